# find_package(muster) defines muster::muster, the SDK. It is a static library,
# so a program that links it links these too.

include(CMakeFindDependencyMacro)

find_dependency(OpenSSL)
find_dependency(Threads)
find_dependency(absl CONFIG)
find_dependency(hwy CONFIG)
find_dependency(yaml-cpp CONFIG)
# A current Protocol Buffers has its own package file; Debian's has none.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_dependency(Protobuf)
endif()
find_dependency(gRPC CONFIG)

include(${CMAKE_CURRENT_LIST_DIR}/muster-targets.cmake)
