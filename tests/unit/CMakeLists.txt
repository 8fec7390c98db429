find_package(hwy CONFIG REQUIRED)

# The kernels' reference must round each product, as the kernels do.
add_compile_options(-ffp-contract=off)
add_compile_definitions(MUSTER_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/client/data")

function(muster_unit_test folder)
  muster_test_folder(unit_${folder}_test ${folder} QUICK SUITE unit LIBRARIES ${ARGN})
  # Tests run out of memory on purpose, which a sanitizer would take for a fault.
  set_property(TEST unit_${folder}_test PROPERTY ENVIRONMENT_MODIFICATION
    ASAN_OPTIONS=path_list_append:allocator_may_return_null=1)
endfunction()

muster_unit_test(proto muster_proto_shm)
muster_unit_test(collectives muster_scripts muster_collectives_group hwy::hwy)
muster_unit_test(cluster muster_cluster_discovery)
muster_unit_test(server muster_server_codec muster_server_worker)
muster_unit_test(client muster_client_cli_npy)

set_source_files_properties(collectives/kernels_test.cc collectives/schedule_checker.cc
  collectives/tensor_test.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
