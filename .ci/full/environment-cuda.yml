# A LibTorch with CUDA and NCCL, installed into .deps-cuda/. The compiler, nvcc and the small libraries come from
# elsewhere: .deps/ and the machine's CUDA toolkit.
name: misstep-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.10.0=cuda130_mkl*
  - cuda-version=13.0
