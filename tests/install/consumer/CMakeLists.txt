# A user's project, which the tests build against an installed misstep.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(misstep 0.1 REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE misstep::trainer)
