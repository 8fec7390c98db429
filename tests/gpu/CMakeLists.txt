if(NOT MUSTER_CUDA OR NOT MUSTER_CUDA_INCLUDE_DIR OR NOT MUSTER_NCCL_INCLUDE_DIR)
  return()
endif()

add_library(gpu_headers INTERFACE)
target_include_directories(gpu_headers SYSTEM INTERFACE
  ${MUSTER_CUDA_INCLUDE_DIR} ${MUSTER_NCCL_INCLUDE_DIR})

# One library, under the names of all three.
set(doubles ${CMAKE_CURRENT_BINARY_DIR}/doubles)
add_library(gpu_doubles MODULE
  doubles/machine.cc
  doubles/memory.cc
  doubles/nccl.cc
  doubles/nccl_kernel.cc
  doubles/streams.cc)
target_link_libraries(gpu_doubles PRIVATE gpu_headers test_reference Threads::Threads)
set_target_properties(gpu_doubles PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${doubles})
file(MAKE_DIRECTORY ${doubles})
foreach(name libcuda.so.1 libcudart.so.12 libcudart.so.13 libnccl.so.2)
  file(CREATE_LINK libgpu_doubles.so ${doubles}/${name} SYMBOLIC)
endforeach()

muster_test(gpu_test SUITE nccl
  SOURCES
    commands_test.cc
    failure_test.cc
    hardware.cc
    memory_test.cc
    order_test.cc
    results_test.cc
    strictness_test.cc
  LIBRARIES gpu_headers muster_collectives_nccl testbed ${CMAKE_DL_LIBS})
target_compile_options(gpu_test PRIVATE -Og)
add_dependencies(gpu_test gpu_doubles programs)
add_custom_target(gpu_suite DEPENDS gpu_test)

# The same program runs on the doubles, on the real libraries without a GPU, and
# on real GPUs. Its suites' names say which they need.
set(real)
foreach(headers ${MUSTER_CUDA_INCLUDE_DIR} ${MUSTER_NCCL_INCLUDE_DIR})
  list(APPEND real LD_LIBRARY_PATH=path_list_append:${headers}/../lib)
endforeach()
set_tests_properties(gpu_test PROPERTIES ENVIRONMENT_MODIFICATION
  "LD_LIBRARY_PATH=path_list_prepend:${doubles};CUDA_VISIBLE_DEVICES=unset:;GTEST_FILTER=set:Gpu*:Doubles*")
add_test(NAME gpu_libraries_test COMMAND gpu_test --gtest_brief=1 --gtest_filter=Real*)
add_test(NAME gpu_hardware_test COMMAND gpu_test --gtest_filter=Gpu*)
set_tests_properties(gpu_libraries_test PROPERTIES LABELS nccl TIMEOUT 120
  ENVIRONMENT_MODIFICATION "${real}")
# So that a machine with one GPU runs NCCL too, from 2.30 on.
set_tests_properties(gpu_hardware_test PROPERTIES LABELS gpu TIMEOUT 1800
  ENVIRONMENT_MODIFICATION "${real};NCCL_MULTI_RANK_GPU_ENABLE=set:1")
