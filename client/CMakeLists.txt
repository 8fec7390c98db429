# NumPy's file format, for the command line.
muster_library(muster_npy
  npy.cc
  npy_header.cc
  output_file.cc)
target_link_libraries(muster_npy PUBLIC muster_tensors absl::function_ref PRIVATE absl::cleanup)

# The SDK. Its public headers expose Abseil, but neither gRPC nor protobuf.
muster_library(muster
  accumulators.cc
  arithmetic.cc
  axis_sum.cc
  call.cc
  claim.cc
  connect.cc
  daemon_address.cc
  daemons.cc
  footprint.cc
  fork_guard.cc
  future.cc
  gradients.cc
  group.cc
  call_specs.cc
  find_worker.cc
  held_calls.cc
  host_daemon.cc
  lease.cc
  local_channel.cc
  local_cluster.cc
  overlaps.cc
  process.cc
  remote_channel.cc
  session.cc
  call_table.cc
  connection.cc
  host_memory_client.cc
  route_choice.cc
  shared_memory.cc
  sparse_sum.cc
  stand_ins.cc
  strategy/attachment.cc
  strategy/replica_threads.cc
  strategy/failure_exchange.cc
  strategy/device_scope.cc
  strategy/input.cc
  strategy/strategy.cc
  strategy/variable.cc
  tensor_space.cc
  timeout.cc
  worker_status.cc)
add_library(muster::muster ALIAS muster)
target_include_directories(muster PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
add_dependencies(muster musterd)
target_link_libraries(muster
  PUBLIC muster_tensors absl::function_ref absl::time
  PRIVATE muster_client_messages muster_cluster muster_collectives muster_local_channel
          muster_security gRPC::grpc++ Threads::Threads)

# Only programs that link the SDK in its build folder look for musterd there.
muster_library(muster_built_daemon built_daemon.cc)
muster_library(muster_no_built_daemon built_daemon.cc)
target_compile_definitions(muster_built_daemon PRIVATE
  MUSTER_BUILT_DAEMON="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/musterd")
target_compile_definitions(muster_no_built_daemon PRIVATE MUSTER_BUILT_DAEMON="")
target_link_libraries(muster PRIVATE
  $<BUILD_INTERFACE:muster_built_daemon> $<INSTALL_INTERFACE:muster_no_built_daemon>)
add_dependencies(muster muster_no_built_daemon)

add_subdirectory(gpu)
add_subdirectory(cli)
add_subdirectory(examples)

option(MUSTER_PYTHON "Build the Python module, as pyproject.toml does" OFF)
if(MUSTER_PYTHON)
  add_subdirectory(python)
endif()
