misstep_library(misstep_history
  SOURCES decoder.cpp encoder.cpp history.cpp
  PUBLIC misstep_support
  PRIVATE nlohmann_json::nlohmann_json)
