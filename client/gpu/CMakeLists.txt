target_sources(muster PRIVATE
  gpu_call.cc
  gpu_ipc_cache.cc
  host_staged_call.cc
  gpu_memory_client.cc)
