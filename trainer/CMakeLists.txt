# The part that needs no LibTorch, which the misstep executable shares.
misstep_library(misstep_trainer_base
  SOURCES presets.cpp schedule.cpp timetable.cpp storage/atomic_file.cpp storage/crc32.cpp
  PRIVATE ZLIB::ZLIB)
if(DEFINED MISSTEP_WITH_TORCH AND NOT MISSTEP_WITH_TORCH)
  return()
endif()

add_subdirectory(kernels)

misstep_library(misstep_trainer
  SOURCES
    data.cpp
    forward_pass.cpp
    trainer.cpp
    trainer_batch.cpp
    trainer_checkpoint.cpp
    trainer_evaluation.cpp
    diagnose/capsule.cpp
    diagnose/diagnosis.cpp
    diagnose/replay.cpp
    diagnose/tracer.cpp
    diagnose/value_range.cpp
    diagnose/watch.cpp
    distributed/backend.cpp
    distributed/communicator.cpp
    distributed/gradient_buckets.cpp
    distributed/rank_states.cpp
    state/flat_state.cpp
    state/gradient_sum.cpp
    state/update_guard.cpp
    storage/checkpoint.cpp
    storage/safetensors.cpp
  PUBLIC misstep_trainer_base misstep_kernels misstep_libtorch
  PRIVATE misstep_gloo nlohmann_json::nlohmann_json)

if(TARGET misstep_cudart)
  target_sources(misstep_trainer PRIVATE distributed/cuda_backend.cpp)
  target_link_libraries(misstep_trainer PRIVATE misstep_kernels_cuda misstep_nccl)
else()
  target_sources(misstep_trainer PRIVATE distributed/no_cuda_backend.cpp)
endif()

add_subdirectory(examples)
