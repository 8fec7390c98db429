find_package(yaml-cpp CONFIG REQUIRED)

# The cluster spec, its sources, and the resolver.
muster_library(muster_cluster
  address.cc
  assemblies.cc
  cluster_file.cc
  device.cc
  devices.cc
  diagnostic.cc
  document.cc
  job_table.cc
  resolver.cc
  spec.cc
  text_encoding.cc
  view.cc
  yaml_dialect.cc)
target_link_libraries(muster_cluster
  PUBLIC absl::status absl::statusor absl::strings absl::time
  # The target gained its namespace in yaml-cpp 0.8.
  PRIVATE absl::span $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
