muster_find_package(CLI11 CONFIG)
muster_find_package(nlohmann_json CONFIG)

muster_layer(npy PUBLIC collectives/tensor)
muster_layer(base PUBLIC client/api nlohmann_json::nlohmann_json)
muster_layer(run PUBLIC base)
muster_layer(files PUBLIC base npy)
muster_layer(bench PUBLIC base)
muster_layer(status PUBLIC base npy)
muster_layer(explain PUBLIC status)
muster_layer(doctor PUBLIC status cluster/etcd collectives/nccl)

# The SDK has the name `muster`, so the command's target needs another.
add_executable(muster_command certs.cc main.cc resolve.cc)
set_target_properties(muster_command PROPERTIES OUTPUT_NAME muster)
target_link_libraries(muster_command PRIVATE muster muster_client_cli_bench
  muster_client_cli_doctor muster_client_cli_explain muster_client_cli_files muster_client_cli_run
  CLI11::CLI11)
add_dependencies(programs muster_command)

set_property(TARGET muster_command muster_client_cli_doctor APPEND
  PROPERTY COMPILE_DEFINITIONS MUSTER_VERSION="${PROJECT_VERSION}")
# Optimising the argument parser would only double its time to compile.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -Og)
