find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

# The library has the name `muster`, so the command's target needs another.
add_executable(muster_command
  bench.cc
  bench_report.cc
  bench_values.cc
  certs.cc
  cluster_state.cc
  console.cc
  doctor.cc
  doctor_links.cc
  doctor_network.cc
  file_collectives.cc
  findings.cc
  reaper.cc
  status_client.cc
  job.cc
  joint_output.cc
  main.cc
  progress_bar.cc
  output_forwarder.cc
  resolve.cc
  run.cc
  status.cc
  status_report.cc
  stopped_tree.cc
  daemon_query.cc
  trace.cc
  trace_events.cc
  trace_timeline.cc)
set_target_properties(muster_command PROPERTIES OUTPUT_NAME muster)
# Optimising the argument parser would only double its time to compile.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -Og)
target_compile_definitions(muster_command PRIVATE MUSTER_VERSION="${PROJECT_VERSION}")
target_link_libraries(muster_command PRIVATE
  muster muster_client_messages muster_cluster muster_local_channel muster_npy muster_security
  absl::str_format CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads)
add_dependencies(programs muster_command)
