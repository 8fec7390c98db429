find_package(OpenSSL 3 REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)

# The cluster spec, its sources, and the resolver.
muster_library(muster_cluster
  address.cc
  address_search.cc
  ancestor.cc
  pending_groups.cc
  cluster_file.cc
  device.cc
  devices.cc
  diagnostic.cc
  discovery.cc
  document.cc
  environment.cc
  host_list.cc
  interface.cc
  job_size.cc
  job_table.cc
  kubernetes.cc
  launchers.cc
  process_state.cc
  registry.cc
  resolver.cc
  small_file.cc
  spec.cc
  stderr_writer.cc
  text_encoding.cc
  view.cc
  yaml_dialect.cc)
target_link_libraries(muster_cluster
  PUBLIC muster_collectives absl::core_headers absl::cleanup absl::status absl::statusor absl::strings absl::time Threads::Threads
  # The target gained its namespace in yaml-cpp 0.8.
  PRIVATE absl::span Threads::Threads $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)

# Tokens, certificates and local users.
muster_library(muster_security
  authority.cc
  certificate.cc
  credentials.cc
  socket_acl.cc
  openssl.cc
  tcp_owners.cc
  tls_probe.cc)
target_link_libraries(muster_security PUBLIC muster_cluster PRIVATE absl::cleanup OpenSSL::SSL)
