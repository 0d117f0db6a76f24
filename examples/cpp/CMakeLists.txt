cmake_minimum_required(VERSION 3.21)
project(hashbag_example LANGUAGES CXX)

find_package(hashbag REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE hashbag::hashbag)

find_package(Threads REQUIRED)
add_executable(serve serve.cpp)
target_link_libraries(serve PRIVATE hashbag::hashbag Threads::Threads)
