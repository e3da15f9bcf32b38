# Defines misstep_libtorch. Only trainer/, harness/probe/ and harness/worker/ may link it.
#
# TorchConfig.cmake is only used to tell where LibTorch is. Running it would end the configuration wherever LibTorch has
# CUDA and the machine has no toolkit, which is what `pip install torch` leaves on most.
find_path(Torch_DIR TorchConfig.cmake PATH_SUFFIXES Torch share/cmake/Torch DOC "The folder of TorchConfig.cmake")
if(NOT EXISTS "${Torch_DIR}/TorchConfig.cmake")
  message(FATAL_ERROR "LibTorch was not found. Add its folder to CMAKE_PREFIX_PATH. For pip's PyTorch, this prints it:\n"
    "  python3 -c 'import torch; print(torch.utils.cmake_prefix_path)'\n"
    "To test scripts, misstep needs no LibTorch: configure with -DMISSTEP_WITH_TORCH=OFF.")
endif()
get_filename_component(torch_root "${Torch_DIR}/../../.." ABSOLUTE)
set(torch_include_dirs "${torch_root}/include" "${torch_root}/include/torch/csrc/api/include")

file(STRINGS "${Torch_DIR}/TorchConfigVersion.cmake" torch_version REGEX "^set\\(PACKAGE_VERSION \"")
string(REGEX MATCH "[0-9.]+" torch_version "${torch_version}")
if(torch_version VERSION_LESS 2.10)
  message(FATAL_ERROR "misstep needs LibTorch 2.10 or later, and ${torch_root} holds ${torch_version}")
endif()
message(STATUS "LibTorch ${torch_version}: ${torch_root}")

# A project that embeds misstep may have found Torch already.
function(misstep_import_torch_library name)
  if(NOT TARGET ${name})
    add_library(${name} SHARED IMPORTED)
    set_target_properties(${name} PROPERTIES IMPORTED_LOCATION "${torch_root}/lib/lib${name}.so")
  endif()
endfunction()
misstep_import_torch_library(c10)
misstep_import_torch_library(torch_cpu)

add_library(misstep_libtorch INTERFACE)
target_link_libraries(misstep_libtorch INTERFACE torch_cpu c10 Threads::Threads)

# conda's LibTorch needs the C++ runtime that lies beside it, which may be newer than the compiler's.
if(EXISTS "${torch_root}/lib/libstdc++.so")
  target_link_directories(misstep_libtorch INTERFACE "${torch_root}/lib")
endif()

# A process loads one OpenMP runtime, and LibTorch needs its own. FindOpenMP takes this as found.
if(EXISTS "${torch_root}/lib/libgomp.so.1")
  set(OpenMP_gomp_LIBRARY "${torch_root}/lib/libgomp.so.1" CACHE FILEPATH "The OpenMP runtime")
endif()

# LibTorch may ship the headers of its own fmt, which do not match the library that misstep links. A folder that holds
# nothing but ours goes in front. Naming our fmt's own folder would not do: compilers ignore that if it is /usr/include.
get_target_property(fmt_include_dir fmt::fmt INTERFACE_INCLUDE_DIRECTORIES)
list(GET fmt_include_dir 0 fmt_include_dir)
if(EXISTS "${torch_root}/include/fmt" AND NOT fmt_include_dir STREQUAL "${torch_root}/include")
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/fmt-headers")
  file(CREATE_LINK "${fmt_include_dir}/fmt" "${PROJECT_BINARY_DIR}/fmt-headers/fmt" SYMBOLIC)
  target_include_directories(misstep_libtorch SYSTEM INTERFACE "${PROJECT_BINARY_DIR}/fmt-headers")
endif()
target_include_directories(misstep_libtorch SYSTEM INTERFACE ${torch_include_dirs})

# Gloo is inside libtorch_cpu, but not every package ships the headers that ProcessGroupGloo.hpp includes. There, each
# of them is made to stand for gloo_declarations.h.
add_library(misstep_gloo INTERFACE)
target_compile_definitions(misstep_gloo INTERFACE USE_C10D_GLOO USE_DISTRIBUTED)
if(NOT EXISTS "${torch_root}/include/gloo/rendezvous/store.h")
  foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
    file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/gloo-headers/gloo/${header}"
      CONTENT "#include \"trainer/distributed/gloo_declarations.h\"\n")
  endforeach()
  target_include_directories(misstep_gloo SYSTEM INTERFACE "${PROJECT_BINARY_DIR}/gloo-headers")
endif()

include(LibTorchCuda)
