# Only headers are needed, as both libraries are loaded at run time. CUDAToolkit_ROOT
# may name a toolkit, or a conda environment without a compiler.
option(MUSTER_CUDA "Support GPUs, if CUDA's headers are found" ON)
if(MUSTER_CUDA)
  find_package(CUDAToolkit 12 QUIET)
  set(hints ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_ROOT} $ENV{CUDAToolkit_ROOT} $ENV{CUDA_HOME})
  set(suffixes include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include targets/sbsa-linux/include)
  find_path(MUSTER_CUDA_INCLUDE_DIR crt/host_defines.h HINTS ${hints} PATH_SUFFIXES ${suffixes})
  find_path(MUSTER_NCCL_INCLUDE_DIR nccl.h HINTS ${hints} $ENV{NCCL_HOME} PATH_SUFFIXES ${suffixes})
endif()

target_sources(muster_tensors PRIVATE tensor_copy.cc)
target_link_libraries(muster_tensors PRIVATE absl::function_ref ${CMAKE_DL_LIBS})
target_sources(muster_collectives PRIVATE
  communicator.cc
  engine_choice.cc
  gpu_memory.cc
  gpu_space.cc
  gpus.cc
  launch_queue.cc
  nccl_engine.cc
  nccl_program.cc)
target_link_libraries(muster_collectives PRIVATE Threads::Threads)

# Each file gets the headers by itself, so that no other depends on where they are.
function(muster_load_at_run_time target file)
  list(REMOVE_ITEM ARGN ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
  list(TRANSFORM ARGN PREPEND -isystem OUTPUT_VARIABLE flags)
  target_sources(${target} PRIVATE ${file})
  set_source_files_properties(${file} TARGET_DIRECTORY ${target} PROPERTIES
    COMPILE_OPTIONS "${flags}" SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

if(MUSTER_CUDA AND MUSTER_CUDA_INCLUDE_DIR)
  muster_load_at_run_time(muster_tensors cuda_library.cc ${MUSTER_CUDA_INCLUDE_DIR})
else()
  message(NOTICE "muster: building without GPU support, as the CUDA Toolkit is not in use")
  target_sources(muster_tensors PRIVATE without_cuda.cc)
endif()
if(MUSTER_CUDA AND MUSTER_CUDA_INCLUDE_DIR AND MUSTER_NCCL_INCLUDE_DIR)
  muster_load_at_run_time(muster_collectives nccl_library.cc
    ${MUSTER_CUDA_INCLUDE_DIR} ${MUSTER_NCCL_INCLUDE_DIR})
else()
  if(MUSTER_CUDA AND MUSTER_CUDA_INCLUDE_DIR)
    message(NOTICE "muster: building without NCCL, as nccl.h was not found")
  endif()
  target_sources(muster_collectives PRIVATE without_nccl.cc)
endif()
