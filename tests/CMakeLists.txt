find_package(GTest CONFIG REQUIRED)

# muster_test(NAME SUITE suite SOURCES ... LIBRARIES ...)
# One GoogleTest program, which `ctest -L suite` runs.
function(muster_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SUITE" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES LABELS ${arg_SUITE} TIMEOUT 900)
  if(NOT TARGET ${arg_SUITE}_suite)
    add_custom_target(${arg_SUITE}_suite)
  endif()
  add_dependencies(${arg_SUITE}_suite ${name})
endfunction()

add_subdirectory(unit)
