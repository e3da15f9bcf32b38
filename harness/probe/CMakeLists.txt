misstep_library(misstep_probe
  SOURCES
    cpu_memory_meter.cpp
    injector.cpp
    link.cpp
    no_cuda_memory_meter.cpp
    probe.cpp
    probe_batch.cpp
    saved_tensors.cpp
    summariser.cpp
  PUBLIC misstep_history misstep_trainer)
