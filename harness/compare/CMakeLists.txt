misstep_library(misstep_compare
  SOURCES agreement.cpp causes.cpp comparison.cpp line_up.cpp settings.cpp updates.cpp
  PUBLIC misstep_checker misstep_scenario
  PRIVATE misstep_checker nlohmann_json::nlohmann_json)
