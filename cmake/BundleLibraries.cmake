# Runs during `cmake --install`, with the variables that Install.cmake sets, and copies the programs' shared libraries.
cmake_policy(VERSION 3.25)
include("${CMAKE_CURRENT_LIST_DIR}/LiesIn.cmake")

foreach(program ${programs})
  execute_process(COMMAND ldd "${program}" OUTPUT_VARIABLE loaded COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "=> /[^\n]+ \\(0x" loaded "${loaded}")
  list(TRANSFORM loaded REPLACE "^=> (.+) \\(0x$" "\\1")
  foreach(library ${loaded})
    misstep_lies_in(needed "${library}" ${passing_trees})
    # A wheel may go to a machine that has only its system's libraries and a PyTorch. If that is pip's and this is
    # conda's, the worker lacks conda's runtimes there.
    if(for_wheel AND (NOT program MATCHES "misstep-worker$" OR library MATCHES "/lib(omp|stdc\\+\\+|gcc_s)\\.so"))
      misstep_lies_in(of_system "${library}" /lib /lib64 /usr/lib /usr/lib64)
      if(NOT of_system)
        set(needed ON)
      endif()
    endif()
    if(needed)
      list(APPEND libraries "${library}")
    endif()
    # MKL loads the kernels for the processor at run time.
    if(needed AND library MATCHES "^(.*)/libmkl_core\\.so")
      file(GLOB kernels "${CMAKE_MATCH_1}/libmkl_def.so.*" "${CMAKE_MATCH_1}/libmkl_mc*.so.*"
        "${CMAKE_MATCH_1}/libmkl_avx*.so.*" "${CMAKE_MATCH_1}/libmkl_vml_*.so.*")
      list(APPEND libraries ${kernels})
    endif()
  endforeach()
endforeach()

list(REMOVE_DUPLICATES libraries)
if(libraries)
  file(INSTALL ${libraries} DESTINATION "${CMAKE_INSTALL_PREFIX}/${bundle}/lib" FOLLOW_SYMLINK_CHAIN MESSAGE_NEVER)
endif()
