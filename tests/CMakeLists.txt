find_package(GTest CONFIG REQUIRED)

function(muster_add_to_suite suite)
  if(NOT TARGET ${suite}_suite)
    add_custom_target(${suite}_suite)
  endif()
  add_dependencies(${suite}_suite ${ARGN})
endfunction()

# muster_test(NAME [QUICK] SUITE suite SOURCES ... LIBRARIES ...)
# One GoogleTest program, which `ctest -L suite` runs, and `./dev test quick` if it is QUICK.
function(muster_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg QUICK SUITE "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES LABELS ${arg_SUITE} TIMEOUT 900)
  muster_add_to_suite(${arg_SUITE} ${name})
  if(arg_QUICK)
    set_property(TEST ${name} APPEND PROPERTY LABELS quick)
    muster_add_to_suite(quick ${name})
  endif()
endfunction()

# The same for all sources of a folder. Most of the compiler's time goes into GoogleTest's
# headers, so they are one unit, and optimising them would save less than it costs.
function(muster_test_folder name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  muster_test(${name} SOURCES ${sources} ${ARGN})
  set_target_properties(${name} PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${name} PRIVATE -Og)
endfunction()

# muster_python_tests(SUITE [MAIN script] DEPENDS target...)
# Runs each *_test.py of the current folder, or else one script, with Debian's own Python,
# which is the one that has its packages. They can import from tests/support/python.
function(muster_python_tests suite)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" MAIN DEPENDS)
  file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.py)
  set(run -m unittest)
  if(arg_MAIN)
    set(files ${arg_MAIN})
    set(run "")
  endif()
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  foreach(file IN LISTS files)
    add_test(NAME ${folder}/${file} COMMAND /usr/bin/python3 -B ${run} ${file}
      WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(${folder}/${file} PROPERTIES LABELS ${suite} TIMEOUT 1500)
    set_property(TEST ${folder}/${file} PROPERTY ENVIRONMENT
      MUSTER_BIN=$<TARGET_FILE_DIR:musterd> MUSTER_VERSION=${PROJECT_VERSION}
      PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/support/python)
  endforeach()
  muster_add_to_suite(${suite} ${arg_DEPENDS})
endfunction()

foreach(folder support sim unit integration gpu large interop cli launchers network monitoring
               soak fuzz)
  add_subdirectory(${folder})
endforeach()
if(TARGET packages)
  add_subdirectory(docker)
  add_subdirectory(package)
endif()
