# Debian's own Python, which is the one that has its NumPy package.
foreach(name IN ITEMS run_test files_test bench_test status_test usage_test examples_test
                      launcher_test resolve_test security_test)
  add_test(NAME cli_${name} COMMAND /usr/bin/python3 -B -m unittest ${name}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(cli_${name} PROPERTIES LABELS interop TIMEOUT 300
    ENVIRONMENT MUSTER_BIN=$<TARGET_FILE_DIR:muster_command>)
endforeach()

if(NOT TARGET interop_suite)
  add_custom_target(interop_suite)
endif()
add_dependencies(interop_suite programs)
