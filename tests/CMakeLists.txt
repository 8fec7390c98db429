find_package(GTest CONFIG REQUIRED)

# muster_test(NAME [HALVED] SUITE suite SOURCES ... LIBRARIES ...)
# One GoogleTest program, which `ctest -L suite` runs. One that mostly waits is HALVED
# into two tests, which can run at once.
function(muster_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "HALVED" "SUITE" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  if(arg_HALVED)
    foreach(half 0 1)
      add_test(NAME ${name}_${half} COMMAND ${CMAKE_COMMAND} -E env GTEST_TOTAL_SHARDS=2
        GTEST_SHARD_INDEX=${half} $<TARGET_FILE:${name}> --gtest_brief=1)
      set_tests_properties(${name}_${half} PROPERTIES LABELS ${arg_SUITE} TIMEOUT 900)
    endforeach()
  else()
    add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
    set_tests_properties(${name} PROPERTIES LABELS ${arg_SUITE} TIMEOUT 900)
  endif()
  if(NOT TARGET ${arg_SUITE}_suite)
    add_custom_target(${arg_SUITE}_suite)
  endif()
  add_dependencies(${arg_SUITE}_suite ${name})
endfunction()

# muster_python_test(NAME SUITE suite COMMAND ... DEPENDS ...)
# Runs Debian's own Python, which is the one that has its packages, in the
# current folder. It can import from tests/cli, tests/interop and tests/package.
function(muster_python_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SUITE" "COMMAND;DEPENDS")
  add_test(NAME ${name} COMMAND /usr/bin/python3 -B ${arg_COMMAND}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set(tests ${PROJECT_SOURCE_DIR}/tests)
  set_tests_properties(${name} PROPERTIES LABELS ${arg_SUITE} TIMEOUT 1500)
  set_property(TEST ${name} PROPERTY ENVIRONMENT
    MUSTER_BIN=$<TARGET_FILE_DIR:musterd> MUSTER_VERSION=${PROJECT_VERSION}
    PYTHONPATH=${tests}/cli:${tests}/interop:${tests}/package)
  if(NOT TARGET ${arg_SUITE}_suite)
    add_custom_target(${arg_SUITE}_suite)
  endif()
  add_dependencies(${arg_SUITE}_suite ${arg_DEPENDS})
endfunction()

foreach(folder unit sim cluster gpu large interop cli launchers network monitoring soak fuzz)
  add_subdirectory(${folder})
endforeach()
if(TARGET packages)
  add_subdirectory(docker)
  add_subdirectory(package)
endif()
