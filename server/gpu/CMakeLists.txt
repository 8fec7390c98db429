target_sources(musterd PRIVATE
  gpu_buffers.cc
  gpu_shares.cc)
