muster_find_package(CLI11 CONFIG)
muster_find_package(prometheus-cpp CONFIG)

muster_layer(worker PUBLIC cluster/resolver collectives/group)
muster_layer(loop PUBLIC cluster/host proto/shm PRIVATE gRPC::grpc++)
muster_layer(codec PUBLIC cluster/etcd cluster/resolver collectives/engine muster_daemon_messages)
muster_layer(transport PUBLIC codec loop cluster/security
  PRIVATE muster_services gRPC::grpc++ gRPC::grpc++_reflection)
muster_layer(peer PUBLIC transport worker)
muster_layer(session PUBLIC transport worker collectives/nccl)
muster_layer(monitoring PUBLIC transport worker PRIVATE prometheus-cpp::pull)
muster_layer(daemon PUBLIC monitoring peer session cluster/discovery)

add_executable(musterd main.cc)
target_link_libraries(musterd PRIVATE muster_server_daemon absl::synchronization CLI11::CLI11)
add_dependencies(programs musterd)

target_compile_definitions(musterd PRIVATE MUSTER_VERSION="${PROJECT_VERSION}")
# It needs <linux/tcp.h>, which clashes with <netinet/tcp.h>.
set_source_files_properties(transport/receive_limit.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
