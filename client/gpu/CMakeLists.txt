target_sources(muster PRIVATE
  gpu_call.cc
  gpu_link.cc
  host_detour.cc
  session_gpu.cc)
