set(HASHBAG_CUDA_ARCHITECTURES "80;90" CACHE STRING "GPUs to compile for; the last also as PTX, for later ones")
option(HASHBAG_CUDA_STRICT "Fail without nvcc, and on its warnings, register spills and local memory" OFF)

file(GLOB host_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cu)
set(HASHBAG_CUDA_SOURCES ${host_sources} ${kernel_sources} CACHE INTERNAL "")

# One translation unit takes a third of the time, but hides the files from clang-tidy.
function(hashbag_compile_as_one target)
  if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endfunction()

if(HASHBAG_CUDA_STRICT)
  set(lacking FATAL_ERROR)
else()
  set(lacking STATUS)
endif()
if(HASHBAG_CUDA)
  find_program(HASHBAG_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(NOT HASHBAG_CUDA OR NOT HASHBAG_NVCC)
  message(${lacking} "hashbag: no CUDA back end, since it is off or nvcc was not found")
  return()
endif()

# nvcc is run directly, since CMake's CUDA language lacks C++20 before 3.25.2.
execute_process(COMMAND ${HASHBAG_NVCC} --dryrun -c none.cu ERROR_VARIABLE settings OUTPUT_QUIET)
string(REGEX MATCH "TOP=([^\r\n]*)" _ "${settings}")
set(toolkit ${CMAKE_MATCH_1})
string(REGEX MATCH "__CUDACC_VER_MAJOR__=([0-9]+)" _ "${settings}")
set(major ${CMAKE_MATCH_1})
find_path(HASHBAG_CUDA_INCLUDE cuda_runtime.h HINTS ${toolkit}/include)
find_library(HASHBAG_CUDART cudart_static HINTS ${toolkit}/lib64 ${toolkit}/lib)
if(NOT major GREATER_EQUAL 12 OR NOT HASHBAG_CUDA_INCLUDE OR NOT HASHBAG_CUDART)
  message(${lacking} "hashbag: no CUDA back end, since ${HASHBAG_NVCC} is not of a whole toolkit 12 or later")
  return()
endif()

# Without fused multiply-adds, initial values and sums have the CPU's bits.
set(flags -std=c++20 -O3 -fmad=false -ccbin ${CMAKE_CXX_COMPILER} -Xcompiler=-fPIC,-fvisibility=hidden
  -I${PROJECT_SOURCE_DIR}/cpp)
foreach(architecture IN LISTS HASHBAG_CUDA_ARCHITECTURES)
  list(APPEND flags -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET HASHBAG_CUDA_ARCHITECTURES -1 latest)
list(APPEND flags -gencode=arch=compute_${latest},code=compute_${latest})

set(objects)
foreach(source IN LISTS kernel_sources)
  get_filename_component(name ${source} NAME_WE)
  set(strict)
  # CUB's kernels are not ours to tune.
  if(HASHBAG_CUDA_STRICT AND NOT name STREQUAL "cub")
    set(strict -Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  endif()
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(OUTPUT ${object}
    COMMAND ${HASHBAG_NVCC} ${flags} ${strict} -MD -MF ${object}.d -c ${source} -o ${object}
    DEPENDS ${source} DEPFILE ${object}.d COMMENT "Compiling ${name}.cu" VERBATIM)
  list(APPEND objects ${object})
endforeach()

add_custom_target(hashbag_kernels DEPENDS ${objects})

add_library(hashbag_cuda STATIC ${host_sources} ${objects})
add_library(hashbag::cuda ALIAS hashbag_cuda)
add_dependencies(hashbag_cuda hashbag_kernels)
hashbag_compile_as_one(hashbag_cuda)
target_compile_options(hashbag_cuda PRIVATE ${HASHBAG_FLAGS})
target_include_directories(hashbag_cuda SYSTEM PRIVATE ${HASHBAG_CUDA_INCLUDE})
# The static runtime looks for a driver only when it is first called.
target_link_libraries(hashbag_cuda PUBLIC hashbag PRIVATE ${HASHBAG_CUDART} pthread ${CMAKE_DL_LIBS} rt)
set_target_properties(hashbag_cuda PROPERTIES EXPORT_NAME cuda)
install(TARGETS hashbag_cuda EXPORT hashbag-targets)
