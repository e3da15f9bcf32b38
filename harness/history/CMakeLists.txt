misstep_library(misstep_history
  SOURCES assembly.cpp decoder.cpp encoder.cpp history.cpp matching.cpp
  PUBLIC misstep_support
  PRIVATE nlohmann_json::nlohmann_json)
