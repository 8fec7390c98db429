add_executable(soak soak.cc)
target_link_libraries(soak PRIVATE testbed absl::flags absl::flags_parse)
set_target_properties(soak PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_test(NAME short_soak COMMAND soak --calls=20000 --cycles=20 --jobs=400)
set_tests_properties(short_soak PROPERTIES LABELS cluster TIMEOUT 900)
add_dependencies(cluster_suite soak)
