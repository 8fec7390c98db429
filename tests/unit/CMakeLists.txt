find_package(hwy CONFIG REQUIRED)

set(sources
  agreement_test.cc
  cluster_file_test.cc
  cpu_quota_test.cc
  discovery_test.cc
  kernels_test.cc
  npy_test.cc
  resolver_test.cc
  ring_test.cc
  schedule_checker.cc
  schedule_test.cc
  spin_guard_test.cc
  tensor_test.cc)
add_library(unit_test_settings INTERFACE)
target_link_libraries(unit_test_settings INTERFACE
  muster_cluster muster_collectives muster_local_channel muster_npy hwy::hwy)
target_compile_definitions(unit_test_settings INTERFACE
  MUSTER_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
# The kernels' reference must round each product, as the kernels do.
target_compile_options(unit_test_settings INTERFACE -ffp-contract=off)

muster_test(unit_test SUITE unit SOURCES ${sources} LIBRARIES unit_test_settings)
# Most of the compiler's time goes into GoogleTest's headers, and optimising the
# tests' own code would save less than it costs.
set_target_properties(unit_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(kernels_test.cc schedule_checker.cc tensor_test.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(unit_test PRIVATE -Og)
# One test runs out of memory on purpose, which a sanitizer would take for a fault.
set_property(TEST unit_test PROPERTY ENVIRONMENT_MODIFICATION
  ASAN_OPTIONS=path_list_append:allocator_may_return_null=1
  TSAN_OPTIONS=path_list_append:allocator_may_return_null=1)

if(NOT CMAKE_UNITY_BUILD)
  # Never built. It gives clang-tidy and editors a command for each file.
  add_library(unit_test_files OBJECT EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(unit_test_files PRIVATE unit_test_settings GTest::gmock)
endif()
