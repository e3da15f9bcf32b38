find_package(rapidcheck REQUIRED)
misstep_library(misstep_explore
  SOURCES
    account.cpp
    aims.cpp
    coverage.cpp
    generator.cpp
    judge.cpp
    scenario_text.cpp
    search.cpp
    setup.cpp
    shrink.cpp
    space.cpp
    terrain.cpp
  PUBLIC misstep_engine
  PRIVATE rapidcheck)
