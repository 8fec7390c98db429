find_package(CLI11 CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)

# What a daemon decides, without gRPC or protobuf. The simulator drives it too.
muster_library(muster_worker
  membership.cc
  failure_detector.cc
  subgroup_rendezvous.cc
  worker.cc)
target_link_libraries(muster_worker PUBLIC muster_cluster muster_collectives)

# The bytes that daemons exchange, without gRPC.
muster_library(muster_codecs
  call_codec.cc
  contacts.cc
  wire_message.cc
  frame_codec.cc
  resolver_codec.cc
  wire_enums.cc)
target_link_libraries(muster_codecs PUBLIC muster_worker muster_daemon_messages)

# Clients' memory, as a daemon holds it.
muster_library(muster_client_memory
  log.cc
  shared_buffer.cc
  staging.cc)
target_link_libraries(muster_client_memory PUBLIC muster_cluster muster_collectives muster_local_channel)

add_executable(musterd
  accept_loop.cc
  bootstrap.cc
  client_buffers.cc
  configuration.cc
  segment_transfer.cc
  daemon.cc
  dialer.cc
  enrollment.cc
  event_loop.cc
  authenticator.cc
  health.cc
  spin_policy.cc
  leases.cc
  link.cc
  local_session.cc
  main.cc
  mesh.cc
  metrics.cc
  metrics_address.cc
  receive_limit.cc
  own_addresses.cc
  remote_session.cc
  resolver_host.cc
  rpc_server.cc
  auth_interceptor.cc
  session.cc
  host_buffers.cc
  status_relay.cc
  status_report.cc
  straggler_set.cc
  stream.cc
  tcp_activity.cc
  tcp_connections.cc
  tcp_sockets.cc
  lifetime.cc
  unix_listener.cc)
# It needs <linux/tcp.h>, which clashes with <netinet/tcp.h>.
set_source_files_properties(receive_limit.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(musterd PRIVATE MUSTER_VERSION="${PROJECT_VERSION}")
target_link_libraries(musterd PRIVATE
  muster_client_memory muster_codecs muster_security muster_services
  absl::synchronization CLI11::CLI11 gRPC::grpc++_reflection prometheus-cpp::pull Threads::Threads)
add_dependencies(programs musterd)

add_subdirectory(gpu)
