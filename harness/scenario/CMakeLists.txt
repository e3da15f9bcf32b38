misstep_library(misstep_scenario
  SOURCES data_file.cpp document.cpp inheritance.cpp program.cpp scenario_reader.cpp scenario_writer.cpp suite.cpp validation.cpp
  PUBLIC misstep_support misstep_trainer_base
  PRIVATE nlohmann_json::nlohmann_json)
