# The part that needs no LibTorch, which the misstep executable shares.
misstep_library(misstep_trainer_base SOURCES atomic_file.cpp presets.cpp schedule.cpp timetable.cpp)
if(DEFINED MISSTEP_WITH_TORCH AND NOT MISSTEP_WITH_TORCH)
  return()
endif()

add_subdirectory(kernels)

misstep_library(misstep_trainer
  SOURCES
    backend.cpp
    capsule.cpp
    checkpoint.cpp
    communicator.cpp
    data.cpp
    diagnosis.cpp
    flat_state.cpp
    forward_pass.cpp
    gradient_buckets.cpp
    rank_states.cpp
    replay.cpp
    safetensors.cpp
    tracer.cpp
    trainer.cpp
    trainer_batch.cpp
    trainer_checkpoint.cpp
    update_guard.cpp
    value_range.cpp
    watch.cpp
  PUBLIC misstep_trainer_base misstep_kernels misstep_libtorch
  PRIVATE misstep_gloo nlohmann_json::nlohmann_json)

if(TARGET misstep_cudart)
  target_sources(misstep_trainer PRIVATE cuda_backend.cpp)
  target_link_libraries(misstep_trainer PRIVATE misstep_kernels_cuda misstep_nccl)
else()
  target_sources(misstep_trainer PRIVATE no_cuda_backend.cpp)
endif()

add_subdirectory(examples)
