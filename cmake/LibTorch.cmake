# Defines misstep_libtorch. Only trainer/, harness/probe/ and harness/worker/ may link it.
find_package(Torch 2.10 REQUIRED)

add_library(misstep_libtorch INTERFACE)
target_link_libraries(misstep_libtorch INTERFACE ${TORCH_LIBRARIES})
