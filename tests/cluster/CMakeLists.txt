find_package(nlohmann_json CONFIG REQUIRED)

string(COMPARE NOTEQUAL "${MUSTER_SANITIZE}" "" sanitized)
muster_library(test_sum sum.cc)
target_link_libraries(test_sum PUBLIC muster)
target_compile_definitions(test_sum PUBLIC MUSTER_SANITIZED=${sanitized})

add_executable(test_replica replica_main.cc)
target_link_libraries(test_replica PRIVATE test_sum)
set_target_properties(test_replica PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# It must round each product, as muster does.
muster_library(test_reference reference.cc)
target_link_libraries(test_reference PUBLIC muster_tensors)
target_compile_options(test_reference PRIVATE -ffp-contract=off)

# The other suites that need daemons use this too.
muster_library(testbed canvas.cc cases.cc process.cc replay.cc replica.cc testbed.cc)
set_source_files_properties(replay.cc PROPERTIES COMPILE_OPTIONS -Og)
target_link_libraries(testbed
  PUBLIC test_reference test_sum GTest::gtest nlohmann_json::nlohmann_json
  PRIVATE muster_client_messages)
target_compile_definitions(testbed
  PUBLIC MUSTER_TEST_DAEMON="$<TARGET_FILE:musterd>"
  PRIVATE
    MUSTER_TEST_CASES="${PROJECT_SOURCE_DIR}/tests/cases"
    MUSTER_TEST_REPLICA="$<TARGET_FILE:test_replica>")
add_dependencies(testbed musterd test_replica)

muster_test(cluster_test HALVED SUITE cluster
  SOURCES
    blame_test.cc
    buffers_test.cc
    conformance_test.cc
    failure_test.cc
    gradients_test.cc
    in_place_test.cc
    input_test.cc
    mismatch_test.cc
    nest_test.cc
    pairs_test.cc
    process_test.cc
    recovery_test.cc
    results_test.cc
    rooted_test.cc
    strategy_test.cc
    subgroup_test.cc
    variable_test.cc
  LIBRARIES testbed absl::cleanup)
# Most of the compiler's time goes into GoogleTest's headers, and most of the
# tests' into their daemons.
set_target_properties(cluster_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
target_compile_options(cluster_test PRIVATE -Og)
