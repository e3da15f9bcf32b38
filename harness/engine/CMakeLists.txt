misstep_library(misstep_engine
  SOURCES interrupt.cpp pool.cpp rank_record.cpp runner.cpp supervisor.cpp worker.cpp
    script/command.cpp
    script/environment.cpp
    script/execution.cpp
    script/failure.cpp
    script/launcher.cpp
    script/listener.cpp
    script/process.cpp
    script/standard.cpp
    script/subject.cpp
  PUBLIC misstep_scenario misstep_script_checker Threads::Threads)
misstep_program(misstep-keeper bin SOURCES script/keeper.cpp)

add_subdirectory(explore)
add_subdirectory(compare)
add_subdirectory(capsule)
