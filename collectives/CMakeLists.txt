find_package(hwy CONFIG REQUIRED)

# Tensors and the arithmetic on them.
muster_library(muster_tensors
  dtype.cc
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
