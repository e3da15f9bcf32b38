# Settles, for a wheel, whether the Python that it is built for has a PyTorch to build the trainer against.

# Sets torch_found to the LibTorch of the Python that the arguments start, or to nothing.
function(misstep_ask_for_pytorch)
  execute_process(OUTPUT_VARIABLE facts OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET
    COMMAND ${ARGN} -B -c "import runpy, sys; print(runpy.run_path(sys.argv[1])['libtorch_root']() or '')"
      "${PROJECT_SOURCE_DIR}/harness/python/misstep/__main__.py")
  set(torch_found "${facts}" PARENT_SCOPE)
endfunction()

if(MISSTEP_PORTABLE)
  set(MISSTEP_WITH_TORCH OFF)
endif()

if(MISSTEP_WITH_TORCH AND NOT Torch_DIR)
  # pip hides the installed packages from a build through Python's environment variables, which -E ignores.
  misstep_ask_for_pytorch("${Python_EXECUTABLE}")
  if(NOT torch_found)
    misstep_ask_for_pytorch("${Python_EXECUTABLE}" -E)
  endif()
  # uv and `python -m build` run a build in a Python of its own, which says nothing of the one that is active.
  if(NOT torch_found AND Python_EXECUTABLE MATCHES "build-env-|/builds-v[0-9]+/")
    if(DEFINED ENV{VIRTUAL_ENV})
      misstep_ask_for_pytorch("$ENV{VIRTUAL_ENV}/bin/python" -E)
    elseif(DEFINED ENV{CONDA_PREFIX})
      misstep_ask_for_pytorch("$ENV{CONDA_PREFIX}/bin/python" -E)
    endif()
  endif()

  set(PACKAGE_VERSION 0)
  if(torch_found)
    include("${torch_found}/share/cmake/Torch/TorchConfigVersion.cmake" OPTIONAL)
  endif()
  if(PACKAGE_VERSION VERSION_LESS 2.10)
    message(WARNING "PyTorch 2.10 or later is not installed, so this misstep will test scripts but have no built-in trainer.")
    set(MISSTEP_WITH_TORCH OFF)
  else()
    set(Torch_DIR "${torch_found}/share/cmake/Torch")
  endif()
endif()

# Only a trainer that runs on GPUs has a use for nvcc.
if(MISSTEP_CUDA STREQUAL "AUTO" AND NOT EXISTS "${Torch_DIR}/../../../lib/libtorch_cuda.so")
  set(MISSTEP_CUDA OFF)
endif()
