find_package(GTest QUIET)
if(NOT GTest_FOUND)
  add_test(NAME googletest_is_not_installed COMMAND "${CMAKE_COMMAND}" -E false)
  set_tests_properties(googletest_is_not_installed PROPERTIES SKIP_RETURN_CODE 1)
  return()
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(latens_tests ${test_sources})
target_link_libraries(latens_tests PRIVATE latens_static GTest::gtest_main)

# Each caps the instruction set, so a processor without one runs the next below it.
foreach(instruction_set baseline avx2 avx512 avx512_bf16)
  add_test(NAME cpp_${instruction_set} COMMAND latens_tests)
  set_tests_properties(cpp_${instruction_set} PROPERTIES TIMEOUT 300 ENVIRONMENT LATENS_CPU_ISA=${instruction_set})
endforeach()
