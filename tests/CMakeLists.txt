include(GoogleTest)

# misstep_test(NAME SOURCES file... LINK target...) labels each of its tests with NAME.
function(misstep_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  misstep_program(${name} tests SOURCES ${arg_SOURCES} LINK ${arg_LINK} GTest::gmock_main rapidcheck)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 600 LABELS ${name} ENVIRONMENT "RC_PARAMS=seed=1")
endfunction()

add_subdirectory(emulation)
add_subdirectory(trainer/kernels)
add_subdirectory(stand_in)
add_subdirectory(harness)
add_subdirectory(reports)
add_subdirectory(benchmarks)
