misstep_library(misstep_scenario
  SOURCES csv.cpp data_file.cpp document.cpp fault_index.cpp inheritance.cpp loose_json.cpp program.cpp
    scenario_reader.cpp scenario_writer.cpp suite.cpp table.cpp table_doubts.cpp table_layout.cpp validation.cpp
  PUBLIC misstep_support misstep_trainer_base
  PRIVATE nlohmann_json::nlohmann_json)
