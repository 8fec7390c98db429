find_package(hwy CONFIG REQUIRED)

# Tensors and the arithmetic on them.
muster_library(muster_tensors
  dtype.cc
  host_memory.cc
  kernels.cc
  shape.cc
  strided_copy.cc
  tensor.cc)
# A fused multiply-add rounds differently, and only some processors have one.
set_source_files_properties(kernels.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_include_directories(muster_tensors PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(muster_tensors
  PUBLIC absl::inlined_vector absl::span absl::status absl::statusor absl::strings
  PRIVATE hwy::hwy)

# The roll call, plans, and the CPU engine that runs them.
muster_library(muster_collectives
  agreement.cc
  attempts.cc
  bytes.cc
  cpu_quota.cc
  descriptor.cc
  group_state.cc
  call.cc
  call_finisher.cc
  cpu_engine.cc
  departures.cc
  point_to_point.cc
  subgroup.cc
  text.cc
  fault.cc
  first_cause.cc
  flexible_inputs.cc
  fold.cc
  group_table.cc
  in_place.cc
  inline_call.cc
  stall_inspector.cc
  pipeline.cc
  layout.cc
  match_queue.cc
  mismatch.cc
  outcome.cc
  plan.cc
  roll_call.cc
  group_view.cc
  schedule.cc
  step.cc
  thread_pool.cc)
target_link_libraries(muster_collectives
  PUBLIC muster_tensors absl::flat_hash_map absl::function_ref absl::time
  PRIVATE absl::cord absl::int128 absl::str_format Threads::Threads)

add_subdirectory(gpu)
