# The CUDA back end, compiled for the CPU against the stand-in headers of this folder.
add_library(hashbag_emulated STATIC ${HASHBAG_CUDA_SOURCES} runtime.cpp warps.cpp)
set(kernel_sources ${HASHBAG_CUDA_SOURCES})
list(FILTER kernel_sources INCLUDE REGEX "\\.cu$")
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++")
# Those with options of their own stay apart.
hashbag_compile_as_one(hashbag_emulated)
set_source_files_properties(runtime.cpp warps.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(hashbag_emulated PRIVATE ${HASHBAG_FLAGS} -fno-strict-aliasing)
target_compile_definitions(hashbag_emulated PUBLIC HASHBAG_EMULATED)
target_include_directories(hashbag_emulated BEFORE PUBLIC .)
target_link_libraries(hashbag_emulated PUBLIC hashbag)
