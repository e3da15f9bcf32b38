misstep_library(misstep_engine
  SOURCES child.cpp interrupt.cpp landlock.cpp memory.cpp pool.cpp process.cpp rank_record.cpp runner.cpp scratch.cpp
    supervisor.cpp
    subjects/builtin/run.cpp
    subjects/builtin/worker.cpp
    subjects/program/budget.cpp
    subjects/program/caches.cpp
    subjects/program/command.cpp
    subjects/program/environment.cpp
    subjects/program/execution.cpp
    subjects/program/failure.cpp
    subjects/program/ignores.cpp
    subjects/program/launcher.cpp
    subjects/program/other_ranks.cpp
    subjects/program/plan.cpp
    subjects/program/policy_block.cpp
    subjects/program/prepared_start.cpp
    subjects/program/processes.cpp
    subjects/program/protection.cpp
    subjects/program/restarts.cpp
    subjects/program/shortening.cpp
    subjects/program/standard.cpp
    subjects/program/subject.cpp
    subjects/program/test_plan.cpp
  PUBLIC misstep_scenario misstep_checker Threads::Threads)
misstep_program(misstep-reaper bin SOURCES landlock.cpp reaper.cpp sweeper.cpp)
add_dependencies(misstep_engine misstep-reaper)
