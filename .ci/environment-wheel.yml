# The toolchain of the portable wheel, installed into .deps-wheel/. What g++ 12 makes of misstep needs no later C++ library
# than conda-forge's RapidCheck does, which is that of manylinux_2_34.
name: misstep-wheel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_impl_linux-64=12.4
  - pip
  - python=3.12
  - sysroot_linux-64=2.28
