misstep_library(misstep_reports
  SOURCES json.cpp junit.cpp terminal.cpp timeline.cpp
  PUBLIC misstep_checker misstep_trainer_base)
