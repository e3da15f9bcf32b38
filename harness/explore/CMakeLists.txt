find_package(rapidcheck REQUIRED)
misstep_library(misstep_explore
  SOURCES
    account.cpp
    coverage.cpp
    generator.cpp
    judge.cpp
    run_layout.cpp
    scenario_text.cpp
    search.cpp
    setup.cpp
    shrink.cpp
    space.cpp
    strategies.cpp
  PUBLIC misstep_engine
  PRIVATE rapidcheck)
