# What users may include. A header that one of these includes must be listed too.
set(MISSTEP_PUBLIC_HEADERS
  harness/history/codec.h
  harness/history/events.h
  harness/history/fields.h
  harness/history/history.h
  harness/history/run_folder.h
  harness/history/stance.h
  harness/history/whole_run_events.h
  harness/probe/assertions.h
  harness/probe/injector.h
  harness/probe/link.h
  harness/probe/loop.h
  harness/probe/memory_meter.h
  harness/probe/probe.h
  harness/probe/saved_tensors.h
  harness/probe/summariser.h
  harness/probe/torch_subject.h
  harness/scenario/csv.h
  harness/scenario/data_file.h
  harness/scenario/defects.h
  harness/scenario/document.h
  harness/scenario/fault.h
  harness/scenario/fault_index.h
  harness/scenario/inheritance.h
  harness/scenario/loose_json.h
  harness/scenario/most_ranks.h
  harness/scenario/policy_names.h
  harness/scenario/program.h
  harness/scenario/scenario.h
  harness/scenario/scenario_json.h
  harness/scenario/schema.h
  harness/scenario/suite.h
  harness/scenario/table_layout.h
  harness/scenario/validation.h
  harness/support/descriptor.h
  harness/support/encoding.h
  harness/support/input_error.h
  harness/support/installation.h
  harness/support/json_writer.h
  harness/support/names.h
  harness/support/overloaded.h
  harness/support/stopwatch.h
  harness/support/temporary_folder.h
  harness/support/text.h
  harness/support/worker_environment.h
  trainer/data.h
  trainer/diagnose/capsule.h
  trainer/diagnose/diagnosis.h
  trainer/diagnose/module_map.h
  trainer/diagnose/replay.h
  trainer/diagnose/tracer.h
  trainer/diagnose/value_range.h
  trainer/diagnose/watch.h
  trainer/distributed/backend.h
  trainer/distributed/communicator.h
  trainer/distributed/gloo_declarations.h
  trainer/distributed/gradient_buckets.h
  trainer/distributed/rank_states.h
  trainer/forward_pass.h
  trainer/kernels/coefficients.h
  trainer/kernels/guard.h
  trainer/kernels/host_device.h
  trainer/kernels/host_kernels.h
  trainer/kernels/kernels.h
  trainer/kernels/prefetch.h
  trainer/kernels/reduction_arithmetic.h
  trainer/kernels/simd_passes.h
  trainer/kernels/simd_targets.h
  trainer/kernels/update_arithmetic-inl.h
  trainer/kernels/update_arithmetic.h
  trainer/model.h
  trainer/module.h
  trainer/observer.h
  trainer/policy.h
  trainer/presets.h
  trainer/random.h
  trainer/schedule.h
  trainer/state/buffer_snapshot.h
  trainer/state/flat_state.h
  trainer/state/gradient_sum.h
  trainer/state/track_record.h
  trainer/state/update_guard.h
  trainer/stop_request.h
  trainer/storage/atomic_file.h
  trainer/storage/checkpoint.h
  trainer/storage/crc32.h
  trainer/storage/json_numbers.h
  trainer/storage/safetensors.h
  trainer/timetable.h
  trainer/trainer.h)

# A released include path keeps working. Each line has such a path, and where its header is now.
set(moved_headers
  trainer/atomic_file.h        trainer/storage/atomic_file.h
  trainer/backend.h            trainer/distributed/backend.h
  trainer/buffer_snapshot.h    trainer/state/buffer_snapshot.h
  trainer/capsule.h            trainer/diagnose/capsule.h
  trainer/checkpoint.h         trainer/storage/checkpoint.h
  trainer/communicator.h       trainer/distributed/communicator.h
  trainer/crc32.h              trainer/storage/crc32.h
  trainer/diagnosis.h          trainer/diagnose/diagnosis.h
  trainer/flat_state.h         trainer/state/flat_state.h
  trainer/gloo_declarations.h  trainer/distributed/gloo_declarations.h
  trainer/gradient_buckets.h   trainer/distributed/gradient_buckets.h
  trainer/json_numbers.h       trainer/storage/json_numbers.h
  trainer/module_map.h         trainer/diagnose/module_map.h
  trainer/rank_states.h        trainer/distributed/rank_states.h
  trainer/replay.h             trainer/diagnose/replay.h
  trainer/safetensors.h        trainer/storage/safetensors.h
  trainer/tracer.h             trainer/diagnose/tracer.h
  trainer/update_guard.h       trainer/state/update_guard.h
  trainer/value_range.h        trainer/diagnose/value_range.h
  trainer/watch.h              trainer/diagnose/watch.h)

set(MISSTEP_FORWARDING_FOLDER "${PROJECT_BINARY_DIR}/forwarding-headers")
set(MISSTEP_FORWARDING_HEADERS "")
while(moved_headers)
  list(POP_FRONT moved_headers released current)
  file(CONFIGURE OUTPUT "${MISSTEP_FORWARDING_FOLDER}/${released}" CONTENT "#pragma once\n\n#include \"${current}\"\n")
  list(APPEND MISSTEP_FORWARDING_HEADERS ${released})
endwhile()
target_include_directories(misstep_settings INTERFACE "${MISSTEP_FORWARDING_FOLDER}")

# misstep_install_headers(FOLDER HEADER...) keeps each header's path from FOLDER.
function(misstep_install_headers folder)
  foreach(header ${ARGN})
    cmake_path(GET header PARENT_PATH parent)
    install(FILES "${folder}/${header}" DESTINATION include/misstep/${parent} COMPONENT headers)
  endforeach()
endfunction()
