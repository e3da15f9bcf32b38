# The Python package reads the same patterns.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ../python/misstep/secrets.txt)
file(READ ../python/misstep/secrets.txt SECRET_PATTERNS)
configure_file(secret_patterns.h.in secret_patterns.h @ONLY)

misstep_library(misstep_support
  SOURCES descriptor.cpp encoding.cpp json_writer.cpp secrets.cpp text.cpp
  PUBLIC fmt::fmt
  PRIVATE misstep_unicode nlohmann_json::nlohmann_json)
target_include_directories(misstep_support PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
