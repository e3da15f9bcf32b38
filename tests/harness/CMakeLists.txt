# These tests spend their time in the libraries, so optimising them would only lengthen the build.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)

misstep_test(misstep_engine_test
  SOURCES engine/defects_test.cpp engine/random_plans_test.cpp engine/supervisor_test.cpp
  LINK misstep_engine)
target_compile_definitions(misstep_engine_test PRIVATE MISSTEP_WORKER_PROGRAM="$<TARGET_FILE:misstep-worker>")
add_dependencies(misstep_engine_test misstep-worker)

misstep_test(misstep_harness_test
  SOURCES
    checker/checker_test.cpp
    checker/ledger_test.cpp
    checker/models_test.cpp
    checker/perturbation_test.cpp
    compare/alignment_test.cpp
    history/history_test.cpp
    history/matching_test.cpp
    scenario/scenario_test.cpp
  LINK misstep_checker misstep_compare misstep_scenario)

# One program for all that needs torch/nn, whose headers take the longest to compile.
misstep_test(misstep_training_test
  SOURCES ../trainer/checkpoint_test.cpp ../trainer/diagnosis_test.cpp ../trainer/stand_in_test.cpp
    ../trainer/stopping_test.cpp ../trainer/trainer_test.cpp ../trainer/watch_test.cpp
    probe/own_loop_test.cpp worker/workloads_test.cpp
  LINK misstep_checker misstep_subject misstep_stand_in misstep_emulated_kernels)
target_compile_definitions(misstep_training_test PRIVATE MISSTEP_FORMAT_SAMPLES="${PROJECT_SOURCE_DIR}/tests/formats")
add_subdirectory(explore)
add_subdirectory(fuzz)

misstep_test(misstep_assertions_test SOURCES probe/assertions_test.cpp)
target_compile_definitions(misstep_assertions_test PRIVATE
  MISSTEP_EXECUTABLE="$<TARGET_FILE:misstep>" MISSTEP_OWN_LOOP="$<TARGET_FILE:misstep-own-loop>")
add_dependencies(misstep_assertions_test misstep misstep-own-loop)
