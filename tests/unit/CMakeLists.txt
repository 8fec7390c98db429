muster_test(tensor_test SUITE unit SOURCES tensor_test.cc LIBRARIES muster_tensors)
# One test runs out of memory on purpose, which a sanitizer would take for a fault.
set_property(TEST tensor_test PROPERTY ENVIRONMENT_MODIFICATION
  ASAN_OPTIONS=path_list_append:allocator_may_return_null=1
  TSAN_OPTIONS=path_list_append:allocator_may_return_null=1)

find_package(hwy CONFIG REQUIRED)
muster_test(kernels_test SUITE unit SOURCES kernels_test.cc LIBRARIES muster_tensors hwy::hwy)
target_compile_options(kernels_test PRIVATE -ffp-contract=off)

muster_test(npy_test SUITE unit SOURCES npy_test.cc LIBRARIES muster_npy)
target_compile_definitions(npy_test PRIVATE MUSTER_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
muster_test(cluster_file_test SUITE unit SOURCES cluster_file_test.cc LIBRARIES muster_cluster)
