misstep_library(misstep_compare
  SOURCES agreement.cpp alignment.cpp causes.cpp comparison.cpp first_parting.cpp line_up.cpp operations.cpp
    settings.cpp trace.cpp updates.cpp
  PUBLIC misstep_checker misstep_scenario
  PRIVATE misstep_checker nlohmann_json::nlohmann_json)
