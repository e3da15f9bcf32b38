# Defines misstep_libtorch. Only trainer/, harness/probe/ and harness/worker/ may link it.
find_package(Torch 2.10 REQUIRED)

add_library(misstep_libtorch INTERFACE)
target_link_libraries(misstep_libtorch INTERFACE ${TORCH_LIBRARIES})

# Gloo is inside libtorch_cpu, but not every package ships the headers that ProcessGroupGloo.hpp includes. There, each
# of them is made to stand for gloo_declarations.h.
add_library(misstep_gloo INTERFACE)
target_compile_definitions(misstep_gloo INTERFACE USE_C10D_GLOO USE_DISTRIBUTED)
find_path(GLOO_INCLUDE_DIR gloo/rendezvous/store.h PATHS ${TORCH_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(NOT GLOO_INCLUDE_DIR)
  foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
    file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/gloo-headers/gloo/${header}"
      CONTENT "#include \"trainer/gloo_declarations.h\"\n")
  endforeach()
  target_include_directories(misstep_gloo SYSTEM INTERFACE "${PROJECT_BINARY_DIR}/gloo-headers")
endif()
