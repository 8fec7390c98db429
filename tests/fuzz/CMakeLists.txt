set(generated ${PROJECT_BINARY_DIR}/generated)

if(NOT MUSTER_FUZZ)
  # Never built. It gives clang-tidy and editors a command for each file.
  add_library(fuzzer_files OBJECT EXCLUDE_FROM_ALL
    cluster_file_fuzzer.cc discovery_fuzzer.cc frame_fuzzer.cc npy_fuzzer.cc ring_fuzzer.cc)
  set_target_properties(fuzzer_files PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(fuzzer_files PRIVATE muster_client_cli_npy muster_server_worker)
  return()
endif()

add_custom_target(fuzz_suite)

# muster_fuzzer(NAME SECONDS n [SEEDS folder] LIBRARIES ...)
# Builds NAME_fuzzer. What it finds stays in build/fuzz/corpus/NAME for its next
# run, and an input that fails is left beside that folder.
function(muster_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SECONDS;SEEDS" LIBRARIES)
  set(target ${name}_fuzzer)
  set(corpus ${PROJECT_BINARY_DIR}/corpus/${name})
  file(MAKE_DIRECTORY ${corpus})
  add_executable(${target} ${target}.cc)
  target_link_libraries(${target} PRIVATE ${arg_LIBRARIES})
  target_link_options(${target} PRIVATE -fsanitize=fuzzer)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${target} COMMAND ${target} -max_total_time=${arg_SECONDS} -timeout=60
    -verbosity=0 -print_final_stats=1 -close_fd_mask=2 -artifact_prefix=${corpus}-
    ${corpus} ${arg_SEEDS})
  set_tests_properties(${target} PROPERTIES LABELS fuzz TIMEOUT 300)
  add_dependencies(fuzz_suite ${target})
endfunction()

# Of server/codec and its messages, only what frames need: the rest would more
# than double the time that it takes to compile.
set(frame_messages call peer status)
list(TRANSFORM frame_messages REPLACE .+ ${generated}/muster/v1/\\0.pb.cc)
set_source_files_properties(${frame_messages} PROPERTIES GENERATED ON COMPILE_OPTIONS -w)
muster_library(frame_codec ${frame_messages}
  ${PROJECT_SOURCE_DIR}/server/codec/call_codec.cc
  ${PROJECT_SOURCE_DIR}/server/codec/wire_message.cc
  ${PROJECT_SOURCE_DIR}/server/codec/frame_codec.cc)
add_dependencies(frame_codec muster_proto_sources)
target_include_directories(frame_codec SYSTEM PRIVATE ${generated})
target_link_libraries(frame_codec PUBLIC muster_server_worker PRIVATE protobuf::libprotobuf)

muster_fuzzer(cluster_file SECONDS 4 SEEDS ${CMAKE_CURRENT_SOURCE_DIR}/seeds/cluster_file
  LIBRARIES muster_cluster_discovery)
muster_fuzzer(discovery SECONDS 3 SEEDS ${CMAKE_CURRENT_SOURCE_DIR}/seeds/discovery
  LIBRARIES muster_cluster_discovery)
muster_fuzzer(frame SECONDS 10 LIBRARIES frame_codec muster_scripts)
muster_fuzzer(npy SECONDS 3 SEEDS ${PROJECT_SOURCE_DIR}/tests/unit/client/data LIBRARIES muster_client_cli_npy)
muster_fuzzer(ring SECONDS 3 LIBRARIES muster_proto_shm)
