misstep_library(misstep_capsule
  SOURCES capsule.cpp diagnosis.cpp divergence.cpp own_reports.cpp launch.cpp replay.cpp running.cpp stored_report.cpp story.cpp
  PUBLIC misstep_engine
  PRIVATE nlohmann_json::nlohmann_json)
