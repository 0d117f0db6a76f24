find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(hashbag_tests ${sources})
target_link_libraries(hashbag_tests PRIVATE hashbag GTest::gtest_main)
add_test(NAME hashbag_tests COMMAND hashbag_tests)
