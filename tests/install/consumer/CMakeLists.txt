# A user's project, which the tests build against an installed misstep.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(misstep 0.1 REQUIRED)
add_library(loop OBJECT train.cpp)
target_link_libraries(loop PUBLIC misstep::trainer)

add_executable(train)
target_link_libraries(train PRIVATE loop)

# Every symbol that the probe needs must come with it.
add_executable(train-probed $<TARGET_OBJECTS:loop>)
target_link_libraries(train-probed PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,misstep::probe>)

file(GLOB loops loops/*.cpp)
if(loops)
  add_executable(example-loops ${loops})
  target_link_libraries(example-loops PRIVATE misstep::probe)
  set_target_properties(example-loops PROPERTIES UNITY_BUILD ON)
endif()
