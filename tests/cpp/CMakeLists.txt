find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS cuda_*_test.cpp)
list(REMOVE_ITEM sources ${cuda_sources})
add_executable(hashbag_tests ${sources})
target_link_libraries(hashbag_tests PRIVATE hashbag GTest::gtest_main)
target_compile_options(hashbag_tests PRIVATE ${HASHBAG_FLAGS})
# AVX-512's width in plain vector code, so that its row shapes are tested on every CPU.
hashbag_add_variant(hashbag_tests wide 16 -Wno-psabi)
add_test(NAME hashbag_tests COMMAND hashbag_tests)

add_executable(hashbag_emulated_tests ${cuda_sources})
target_link_libraries(hashbag_emulated_tests PRIVATE hashbag_emulated GTest::gtest_main)
# Unoptimized, since the time goes into the kernels.
target_compile_options(hashbag_emulated_tests PRIVATE ${HASHBAG_FLAGS} -O0)
add_test(NAME hashbag_emulated_tests COMMAND hashbag_emulated_tests)

# The same tests for a real GPU. They are built only when asked for, and fail without one.
if(TARGET hashbag_cuda)
  add_executable(hashbag_gpu_tests EXCLUDE_FROM_ALL ${cuda_sources})
  target_link_libraries(hashbag_gpu_tests PRIVATE hashbag_cuda GTest::gtest_main)
  target_include_directories(hashbag_gpu_tests SYSTEM PRIVATE ${HASHBAG_CUDA_INCLUDE})
  target_compile_options(hashbag_gpu_tests PRIVATE ${HASHBAG_FLAGS} -O0)
  set_target_properties(hashbag_gpu_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()

foreach(variant avx2 avx512)
  if(TARGET hashbag_${variant})
    add_test(NAME ${variant}_code_stays_in_its_namespace
      COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DVARIANT=${variant}
        -DOBJECT=$<TARGET_OBJECTS:hashbag_${variant}> -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
  endif()
endforeach()

add_executable(hashbag_example ${PROJECT_SOURCE_DIR}/examples/cpp/train.cpp)
target_link_libraries(hashbag_example PRIVATE hashbag)
add_test(NAME hashbag_example COMMAND hashbag_example)

add_executable(hashbag_serving_example ${PROJECT_SOURCE_DIR}/examples/cpp/serve.cpp)
target_link_libraries(hashbag_serving_example PRIVATE hashbag)
add_test(NAME hashbag_serving_example COMMAND hashbag_serving_example)
