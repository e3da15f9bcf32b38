# Everything that ./dev needs, installed into .deps/. The PyTorch pin is the oldest supported LibTorch.
name: misstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch=2.10.0=cpu*
  - libtorch=2.10.0=cpu*
  # Toolchain
  - gxx=14
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  # Libraries
  - nlohmann_json=3.12.0
  - cli11=2.7.2
  - fmt=12.1.0
  - libhwy=1.4.0
  - rapidcheck=2023.4.13
  - rapidjson=1.1.0.post20250205
  - zlib=1.3.2
  - libzlib=1.3.2
  # Tests
  - gtest=1.17.0
  - gmock=1.17.0
  - pytest=9.1
  - pytest-xdist=3.8
  - scikit-learn=1.9
  - safetensors=0.8.0
  - jsonschema=4.26.0
  - actionlint=1.7.12
  # Lint
  - clang=22.1
  - clang-tools=22.1
  - clang-format=22.1
  - ruff=0.16
  - mypy=1.20
