misstep_library(misstep_workloads
  SOURCES
    workloads/ctc.cpp
    workloads/detector.cpp
    workloads/lm.cpp
    workloads/mlp.cpp
    workloads/network.cpp
    workloads/snn.cpp
    workloads/synthetic.cpp
    workloads/task.cpp
    workloads/task_data.cpp
    workloads/transformer.cpp
  PUBLIC misstep_scenario misstep_trainer)

misstep_library(misstep_subject
  SOURCES
    defects/accumulation.cpp
    defects/counting.cpp
    defects/defects.cpp
    defects/ranks.cpp
    defects/resuming.cpp
    defects/skipping.cpp
    defects/whole_run.cpp
    model_copy.cpp
    probed.cpp
    rank.cpp
    server.cpp
    tape.cpp
  PUBLIC misstep_probe misstep_workloads)

misstep_program(misstep-worker bin SOURCES main.cpp LINK misstep_subject)
