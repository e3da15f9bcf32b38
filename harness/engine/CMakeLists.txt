misstep_library(misstep_engine
  SOURCES interrupt.cpp pool.cpp rank_record.cpp runner.cpp supervisor.cpp worker.cpp
  PUBLIC misstep_checker misstep_scenario Threads::Threads)
add_subdirectory(explore)
add_subdirectory(compare)
add_subdirectory(capsule)
