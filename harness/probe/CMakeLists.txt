misstep_library(misstep_probe
  SOURCES
    cpu_memory_meter.cpp
    injector.cpp
    link.cpp
    loop.cpp
    probe.cpp
    probe_batch.cpp
    probe_whole_run.cpp
    program_plan.cpp
    saved_tensors.cpp
    summariser.cpp
    whole_run/layer_modes.cpp
    whole_run/parameter_log.cpp
    whole_run/saved_files.cpp
  PUBLIC misstep_history misstep_scenario misstep_trainer)

set_source_files_properties(whole_run/layer_modes.cpp PROPERTIES COMPILE_DEFINITIONS NDEBUG)

if(TARGET misstep_cudart)
  target_sources(misstep_probe PRIVATE cuda_memory_meter.cpp)
else()
  target_sources(misstep_probe PRIVATE no_cuda_memory_meter.cpp)
endif()

misstep_program(misstep-own-loop bin SOURCES examples/own_loop.cpp LINK misstep_probe)
file(GLOB loop_examples CONFIGURE_DEPENDS examples/loops/*.cpp)
misstep_program(misstep-example-loops bin SOURCES ${loop_examples} LINK misstep_probe)
