# NumPy's file format, for the command line.
muster_library(muster_npy
  npy.cc
  npy_header.cc
  output_file.cc)
target_link_libraries(muster_npy PUBLIC muster_tensors absl::function_ref PRIVATE absl::cleanup)
