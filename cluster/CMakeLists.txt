muster_find_package(OpenSSL 3)
muster_find_package(yaml-cpp CONFIG)

muster_layer(spec PUBLIC collectives/base)
target_compile_definitions(muster_cluster_spec PRIVATE MUSTER_VERSION="${PROJECT_VERSION}")
muster_layer(host PUBLIC spec)
muster_layer(file PUBLIC spec)
muster_layer(resolver PUBLIC spec)
muster_layer(discovery PUBLIC file host resolver)
muster_layer(security PUBLIC file host PRIVATE OpenSSL::SSL)
muster_layer(etcd PUBLIC security PRIVATE gRPC::grpc++)

# The target gained its namespace in yaml-cpp 0.8.
target_link_libraries(muster_cluster_file PRIVATE
  $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
