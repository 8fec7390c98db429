muster_find_package(hwy CONFIG)

muster_layer(base PUBLIC absl::btree absl::cleanup absl::cord absl::core_headers absl::flat_hash_map
  absl::flat_hash_set absl::function_ref absl::inlined_vector absl::int128 absl::span absl::status
  absl::statusor absl::str_format absl::strings absl::time Threads::Threads)
muster_layer(cuda PUBLIC base WITHOUT cuda_library.cc without_cuda.cc)
muster_layer(tensor PUBLIC base PRIVATE cuda)
muster_layer(kernels PUBLIC tensor PRIVATE hwy::hwy)
muster_layer(agreement PUBLIC kernels)
muster_layer(plan PUBLIC agreement)
muster_layer(folding PUBLIC kernels)
muster_layer(engine PUBLIC folding plan)
muster_layer(cpu PUBLIC engine)
muster_layer(nccl PUBLIC cuda engine WITHOUT nccl_library.cc without_nccl.cc)
muster_layer(group PUBLIC cpu)

target_include_directories(muster_collectives_base PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(muster_collectives_cuda PRIVATE ${CMAKE_DL_LIBS})
# A fused multiply-add rounds differently, and only some processors have one.
target_compile_options(muster_collectives_kernels PRIVATE -ffp-contract=off)
# Highway compiles the file once for each instruction set.
set_source_files_properties(kernels/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Only headers are needed, as both libraries are loaded at run time. CUDAToolkit_ROOT
# may name a toolkit, or a conda environment without a compiler. A wheel's build finds
# NVIDIA's own wheels.
option(MUSTER_CUDA "Support GPUs, if CUDA's headers are found" ON)
if(MUSTER_CUDA)
  find_package(CUDAToolkit 12 QUIET)
  set(hints ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_ROOT} $ENV{CUDAToolkit_ROOT} $ENV{CUDA_HOME})
  set(suffixes include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include targets/sbsa-linux/include
    nvidia/cu13/include nvidia/nccl/include)
  find_path(MUSTER_CUDA_INCLUDE_DIR crt/host_defines.h HINTS ${hints} PATH_SUFFIXES ${suffixes})
  find_path(MUSTER_NCCL_INCLUDE_DIR nccl.h HINTS ${hints} $ENV{NCCL_HOME} PATH_SUFFIXES ${suffixes})
endif()

# Each file gets the headers by itself, so that no other depends on where they are.
function(muster_load_at_run_time target file)
  list(REMOVE_ITEM ARGN ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
  list(TRANSFORM ARGN PREPEND -isystem OUTPUT_VARIABLE flags)
  target_sources(${target} PRIVATE ${file})
  set_source_files_properties(${file} TARGET_DIRECTORY ${target} PROPERTIES
    COMPILE_OPTIONS "${flags}" SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

if(MUSTER_CUDA AND MUSTER_CUDA_INCLUDE_DIR)
  muster_load_at_run_time(muster_collectives_cuda cuda/cuda_library.cc ${MUSTER_CUDA_INCLUDE_DIR})
else()
  message(NOTICE "muster: building without GPU support, as the CUDA Toolkit is not in use")
  target_sources(muster_collectives_cuda PRIVATE cuda/without_cuda.cc)
endif()
if(MUSTER_CUDA AND MUSTER_CUDA_INCLUDE_DIR AND MUSTER_NCCL_INCLUDE_DIR)
  muster_load_at_run_time(muster_collectives_nccl nccl/nccl_library.cc
    ${MUSTER_CUDA_INCLUDE_DIR} ${MUSTER_NCCL_INCLUDE_DIR})
else()
  if(MUSTER_CUDA AND MUSTER_CUDA_INCLUDE_DIR)
    message(NOTICE "muster: building without NCCL, as nccl.h was not found")
  endif()
  target_sources(muster_collectives_nccl PRIVATE nccl/without_nccl.cc)
endif()
