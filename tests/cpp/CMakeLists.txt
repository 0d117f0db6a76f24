find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(hashbag_tests ${sources})
target_link_libraries(hashbag_tests PRIVATE hashbag GTest::gtest_main)
target_compile_options(hashbag_tests PRIVATE ${HASHBAG_FLAGS})
# AVX-512's width in plain vector code, so that its row shapes are tested on every CPU.
hashbag_add_variant(hashbag_tests wide 16 -Wno-psabi)
add_test(NAME hashbag_tests COMMAND hashbag_tests)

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
