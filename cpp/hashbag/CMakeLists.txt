include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Without contraction, initial values and sums have the same bits in every variant.
set(HASHBAG_FLAGS -Wall -Wextra -fno-math-errno -ffp-contract=off CACHE INTERNAL "")

add_library(hashbag STATIC
  cpu/index.cpp cpu/pages.cpp cpu/parallel.cpp cpu/scratch.cpp cpu/sieve.cpp cpu/simd.cpp cpu/sort.cpp
  store/admission.cpp store/agenda.cpp store/assignment.cpp store/batch.cpp store/cache.cpp store/cache_rows.cpp
  store/config.cpp store/deal.cpp store/eviction.cpp store/gradients.cpp store/insertion.cpp store/job.cpp
  store/layout.cpp store/lookup.cpp store/matrix.cpp store/memory.cpp store/optimizer.cpp store/plan.cpp
  store/reach.cpp store/schedule.cpp store/step.cpp store/store.cpp store/table.cpp store/transfer.cpp
  store/turnover.cpp store/values.cpp)
add_library(hashbag::hashbag ALIAS hashbag)
target_compile_features(hashbag PUBLIC cxx_std_20)
target_compile_options(hashbag PRIVATE ${HASHBAG_FLAGS})
target_include_directories(hashbag PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
add_subdirectory(exchange)
add_subdirectory(features)
add_subdirectory(serving)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(hashbag PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "This compiler has no OpenMP, so hashbag will use one thread")
endif()

# Compiles the kernels into `target` as the variant `name`; further arguments are compiler flags.
function(hashbag_add_variant target name lanes)
  add_library(hashbag_${name} OBJECT ${PROJECT_SOURCE_DIR}/cpp/hashbag/cpu/kernels/variant.cpp)
  target_include_directories(hashbag_${name} PRIVATE ${PROJECT_SOURCE_DIR}/cpp)
  target_compile_definitions(hashbag_${name} PRIVATE
    HASHBAG_VARIANT=${name} HASHBAG_VARIANT_NAME="${name}" HASHBAG_LANES=${lanes})
  target_compile_options(hashbag_${name} PRIVATE ${HASHBAG_FLAGS} ${ARGN})
  if(CMAKE_CXX_FLAGS_DEBUG MATCHES "sanitize=address" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # The unrolled kernels compile in a seventh of the time so, and ASan still checks each access.
    target_compile_options(hashbag_${name} PRIVATE -Og --param=asan-instrumentation-with-call-threshold=0
      -fno-sanitize-address-use-after-scope -fno-sanitize=null,pointer-overflow,object-size)
  endif()
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:hashbag_${name}>)
endfunction()

hashbag_add_variant(hashbag portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # cpu/simd.cpp checks the CPU for the same features.
  hashbag_add_variant(hashbag avx2 8 -mavx2 -mf16c -mfma -mbmi -mbmi2)
  hashbag_add_variant(hashbag avx512 16 -mavx512f -mavx512dq -mavx512vl -mbmi -mbmi2)
  target_compile_definitions(hashbag PRIVATE HASHBAG_X86_VARIANTS)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/hashbag)
install(TARGETS hashbag EXPORT hashbag-targets)
install(DIRECTORY ./ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/hashbag
  FILES_MATCHING PATTERN "*.h" PATTERN kernels EXCLUDE)
install(EXPORT hashbag-targets NAMESPACE hashbag:: DESTINATION ${package_dir})
configure_package_config_file(${PROJECT_SOURCE_DIR}/cmake/hashbag-config.cmake.in hashbag-config.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(hashbag-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/hashbag-config.cmake
  ${CMAKE_CURRENT_BINARY_DIR}/hashbag-config-version.cmake DESTINATION ${package_dir})
