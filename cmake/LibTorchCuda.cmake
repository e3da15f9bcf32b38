# Adds LibTorch's CUDA half to misstep_libtorch if it has one that can be built against here, and then defines
# torch_cuda, misstep_cudart and misstep_nccl. Otherwise the build is for the CPU.
macro(misstep_leave_cuda_out reason)
  if(MISSTEP_CUDA STREQUAL "ON")
    message(FATAL_ERROR "MISSTEP_CUDA is ON, but ${reason}")
  endif()
  message(STATUS "Building for the CPU only: ${reason}")
  return()
endmacro()

if(NOT EXISTS "${torch_root}/lib/libtorch_cuda.so")
  misstep_leave_cuda_out("the LibTorch in ${torch_root} has no CUDA")
elseif(MISSTEP_CUDA STREQUAL "OFF")
  misstep_leave_cuda_out("MISSTEP_CUDA is OFF")
elseif(NOT MISSTEP_HAS_NVCC)
  misstep_leave_cuda_out("there is no working nvcc")
endif()

set(cudart_pattern "libcudart[-0-9a-f]*\\.so\\.([0-9]+)")
file(STRINGS "${torch_root}/lib/libc10_cuda.so" cudart_name REGEX "^${cudart_pattern}$" LIMIT_COUNT 1)
if(cudart_name MATCHES "${cudart_pattern}")
  if(NOT CMAKE_MATCH_1 EQUAL CUDAToolkit_VERSION_MAJOR)
    misstep_leave_cuda_out("LibTorch is for CUDA ${CMAKE_MATCH_1} and nvcc is ${CUDAToolkit_VERSION}")
  endif()
endif()

# LibTorch's own copies come before the toolkit's: a process loads one runtime, and ProcessGroupNCCL's layout depends on
# NCCL's version. pip keeps them in packages beside torch.
file(GLOB torch_neighbours "${torch_root}/../nvidia/*")
find_path(MISSTEP_NCCL_INCLUDE_DIR nccl.h HINTS "${torch_root}" ${torch_neighbours} PATH_SUFFIXES include NO_DEFAULT_PATH)
find_path(MISSTEP_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT MISSTEP_NCCL_INCLUDE_DIR)
  misstep_leave_cuda_out("nccl.h was not found (set MISSTEP_NCCL_INCLUDE_DIR)")
endif()
find_library(MISSTEP_CUDART NAMES ${cudart_name} cudart HINTS "${torch_root}" ${torch_neighbours} PATH_SUFFIXES lib
  NO_DEFAULT_PATH)

# LibTorch's CUDA classes change between releases. That must not cost the CPU build.
if(torch_version VERSION_GREATER_EQUAL 2.12 AND NOT MISSTEP_CUDA_FITS STREQUAL torch_version)
  block(PROPAGATE cuda_fits)
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
    set(folders "${PROJECT_SOURCE_DIR}" "${MISSTEP_NCCL_INCLUDE_DIR}" ${torch_include_dirs} ${CUDAToolkit_INCLUDE_DIRS})
    try_compile(cuda_fits
      SOURCES "${PROJECT_SOURCE_DIR}/trainer/distributed/cuda_backend.cpp" "${PROJECT_SOURCE_DIR}/harness/probe/cuda_memory_meter.cpp"
      NO_CACHE CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${folders}" COMPILE_DEFINITIONS -DUSE_C10D_NCCL -DUSE_DISTRIBUTED)
  endblock()
  if(NOT cuda_fits)
    misstep_leave_cuda_out("misstep's CUDA code does not compile with LibTorch ${torch_version}. It does with 2.10, 2.11 and 2.16")
  endif()
  set(MISSTEP_CUDA_FITS "${torch_version}" CACHE INTERNAL "")
endif()

add_library(misstep_cudart INTERFACE)
target_include_directories(misstep_cudart SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(misstep_cudart INTERFACE "$<IF:$<BOOL:${MISSTEP_CUDART}>,${MISSTEP_CUDART},CUDA::cudart>")

add_library(misstep_nccl INTERFACE)
target_compile_definitions(misstep_nccl INTERFACE USE_C10D_NCCL)
# As with fmt, a folder of its own puts this header ahead of another version's.
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/nccl-headers/nccl.h" CONTENT "#include \"${MISSTEP_NCCL_INCLUDE_DIR}/nccl.h\"\n")
target_include_directories(misstep_libtorch SYSTEM BEFORE INTERFACE "${PROJECT_BINARY_DIR}/nccl-headers")

misstep_import_torch_library(c10_cuda)
misstep_import_torch_library(torch_cuda)
# libtorch_cuda registers its operators as it loads, so a program needs it even if it names none of its symbols.
set(CMAKE_LINK_LIBRARY_USING_ALWAYS_NEEDED "LINKER:--push-state,--no-as-needed" "<LINK_ITEM>" "LINKER:--pop-state"
  CACHE INTERNAL "")
set(CMAKE_LINK_LIBRARY_USING_ALWAYS_NEEDED_SUPPORTED ON CACHE INTERNAL "")
target_link_libraries(misstep_libtorch INTERFACE "$<LINK_LIBRARY:ALWAYS_NEEDED,torch_cuda>" c10_cuda misstep_cudart)
message(STATUS "Building for the CPU and CUDA ${CUDAToolkit_VERSION}")
