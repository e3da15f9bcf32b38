# The .cu files of trainer/kernels/, compiled as C++ against the headers here. Hidden symbols let a program link these
# beside nvcc's.
set(CMAKE_UNITY_BUILD OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include_directories(BEFORE .)
link_libraries(misstep_settings)
# A GPU faults on a misaligned load. glibc's checked longjmp refuses to move between stacks.
add_compile_options(-ffp-contract=off -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error
  -U_FORTIFY_SOURCE -fcf-protection=none)

set(kernel_folder "${PROJECT_SOURCE_DIR}/trainer/kernels")
set(kernel_files cuda_kernels cuda_reductions cuda_update)
add_library(misstep_emulator OBJECT block.cpp streams.cpp)
foreach(file IN LISTS kernel_files)
  set_source_files_properties("${kernel_folder}/${file}.cu" PROPERTIES LANGUAGE CXX)
  add_library(misstep_emulated_${file} OBJECT "${kernel_folder}/${file}.cu")
endforeach()
list(TRANSFORM kernel_files PREPEND misstep_emulated_ OUTPUT_VARIABLE emulated_files)
add_library(misstep_emulated_kernels SHARED)
target_link_libraries(misstep_emulated_kernels PRIVATE misstep_emulator ${emulated_files})

# plant_fault(NAME FILE SOUND FAULTY TESTS) builds the kernels with one piece of text replaced, and requires that the
# emulated TESTS, which pass on the sound kernels, fail on those.
function(plant_fault name file sound faulty tests)
  set(source "${kernel_folder}/${file}.cu")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${source}")
  file(READ "${source}" text)
  string(REPLACE "${sound}" "${faulty}" planted "${text}")
  if(planted STREQUAL text)
    message(FATAL_ERROR "The fault ${name} cannot be planted: ${file}.cu no longer has `${sound}`")
  endif()
  file(CONFIGURE OUTPUT ${name}.cu CONTENT "@planted@" @ONLY)
  set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/${name}.cu" PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-O1;-w")
  add_library(misstep_planted_${name} SHARED "${CMAKE_CURRENT_BINARY_DIR}/${name}.cu")
  list(REMOVE_ITEM emulated_files misstep_emulated_${file})
  target_link_libraries(misstep_planted_${name} PRIVATE misstep_emulator ${emulated_files})
  add_test(NAME PlantedKernelFault.${name}
    COMMAND ${CMAKE_COMMAND} -E env "LD_PRELOAD=./$<TARGET_FILE_NAME:misstep_planted_${name}>"
      "RC_PARAMS=seed=1 noshrink=1" $<TARGET_FILE:misstep_kernels_test> --gtest_filter=Gpu/${tests}/emulated)
  set_tests_properties(PlantedKernelFault.${name} PROPERTIES LABELS misstep_kernels_test
    PASS_REGULAR_EXPRESSION "FAILED  . Gpu/|Illegal instruction")
endfunction()

plant_fault(missing_barrier cuda_reductions "__syncthreads()" "" Summarise.MatchesTheReference*)
plant_fault(barrier_in_a_branch cuda_reductions "__syncthreads()" "if (threadIdx.x < kSketchSize) __syncthreads()"
  Summarise.MatchesTheReference*)
plant_fault(every_thread_stores_the_sum cuda_reductions "if (threadIdx.x == 0) parts" "parts" Measure.MatchesATenInDouble)
plant_fault(one_sweep_of_the_grid cuda_reductions "index += threads_in_grid() * kQuadSize" "index = count"
  Accumulate.CoversALongBuffer)
plant_fault(wrong_bound cuda_update "quad + kQuadSize < group.end ?" "quad < group.end ?"
  UpdatePass.KeepsPaddingAtZero)
plant_fault(misaligned_load cuda_update "whole = aligned &&" "whole =" UpdatePass.MatchesTheReference*)
plant_fault(wrong_stream cuda_kernels "{1, 1, stream()}" "{1, 1, nullptr}" Decide.*)
