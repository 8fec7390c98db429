# Debian's own Python, which is the one that has its grpcio and NumPy packages.
foreach(name IN ITEMS stub_client_test bad_client_test credentials_test host_daemon_test
    limits_test strangers_test)
  add_test(NAME ${name} COMMAND /usr/bin/python3 -B -m unittest ${name}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES LABELS interop TIMEOUT 300
    ENVIRONMENT MUSTER_BIN=$<TARGET_FILE_DIR:musterd>)
endforeach()

if(NOT TARGET interop_suite)
  add_custom_target(interop_suite)
endif()
add_dependencies(interop_suite programs)
