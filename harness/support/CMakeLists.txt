misstep_library(misstep_support
  SOURCES descriptor.cpp encoding.cpp json_writer.cpp text.cpp
  PUBLIC fmt::fmt
  PRIVATE misstep_unicode nlohmann_json::nlohmann_json)
