misstep_library(misstep_probe
  SOURCES
    cpu_memory_meter.cpp
    injector.cpp
    link.cpp
    loop.cpp
    probe.cpp
    probe_batch.cpp
    saved_tensors.cpp
    summariser.cpp
  PUBLIC misstep_history misstep_scenario misstep_trainer)

if(TARGET misstep_cudart)
  target_sources(misstep_probe PRIVATE cuda_memory_meter.cpp)
else()
  target_sources(misstep_probe PRIVATE no_cuda_memory_meter.cpp)
endif()

misstep_program(misstep-own-loop bin SOURCES examples/own_loop.cpp LINK misstep_probe)
