target_sources(musterd PRIVATE
  gpu_port.cc
  gpu_shares.cc
  session_gpu.cc)
