find_package(nlohmann_json CONFIG REQUIRED)

string(COMPARE NOTEQUAL "${MUSTER_SANITIZE}" "" sanitized)
muster_library(test_sum sum.cc)
target_link_libraries(test_sum PUBLIC muster muster_client_strategy)
target_compile_definitions(test_sum PUBLIC MUSTER_SANITIZED=${sanitized})

add_executable(test_replica replica_main.cc)
target_link_libraries(test_replica PRIVATE test_sum)
set_target_properties(test_replica PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# It must round each product, as muster does.
muster_library(test_reference reference.cc)
target_link_libraries(test_reference PUBLIC muster_collectives_tensor)
target_compile_options(test_reference PRIVATE -ffp-contract=off)

# Real daemons and replicas, for every suite that needs them.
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
