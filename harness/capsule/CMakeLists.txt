misstep_library(misstep_capsule
  SOURCES capsule.cpp child.cpp diagnosis.cpp launch.cpp replay.cpp stored_report.cpp story.cpp
  PUBLIC misstep_engine
  PRIVATE nlohmann_json::nlohmann_json)
