muster_layer(os PUBLIC cluster/spec proto/shm)
target_link_libraries(muster_client_os PRIVATE ${CMAKE_DL_LIBS})
muster_layer(channel PUBLIC os cluster/discovery cluster/security muster_client_messages
  PRIVATE gRPC::grpc++)
muster_layer(launch PUBLIC channel WITHOUT built_daemon.cc)
muster_layer(memory PUBLIC os collectives/tensor)
muster_layer(ops PUBLIC memory collectives/kernels muster_client_messages)
# Its header is all that is used.
find_path(MUSTER_XXHASH_INCLUDE_DIR xxhash.h)
if(NOT MUSTER_XXHASH_INCLUDE_DIR)
  muster_lacks(xxHash)
endif()
target_include_directories(muster_client_ops SYSTEM PRIVATE ${MUSTER_XXHASH_INCLUDE_DIR})
# GCC refuses that header's inlining at -Og.
set_source_files_properties(ops/contents.cc ops/xxh3_avx2.cc PROPERTIES
  COMPILE_OPTIONS -O2 SKIP_UNITY_BUILD_INCLUSION ON)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set_property(SOURCE ops/xxh3_avx2.cc APPEND PROPERTY COMPILE_OPTIONS -mavx2)
endif()
muster_layer(session PUBLIC channel ops collectives/agreement collectives/cuda
  collectives/folding)
muster_layer(api PUBLIC launch session)
muster_layer(strategy PUBLIC api)

# The SDK. Its public headers expose Abseil, but neither gRPC nor protobuf.
add_library(muster INTERFACE)
add_library(muster::muster ALIAS muster)
target_link_libraries(muster INTERFACE muster_collectives_base $<LINK_ONLY:muster_client_strategy>)
foreach(target muster muster_client_os)
  set_property(TARGET ${target} APPEND PROPERTY INTERFACE_INCLUDE_DIRECTORIES
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
endforeach()

# Only programs that link the SDK in its build folder look for musterd there.
muster_library(muster_built_daemon launch/built_daemon.cc)
muster_library(muster_no_built_daemon launch/built_daemon.cc)
target_compile_definitions(muster_built_daemon PRIVATE
  MUSTER_BUILT_DAEMON="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/musterd")
target_compile_definitions(muster_no_built_daemon PRIVATE MUSTER_BUILT_DAEMON="")
target_link_libraries(muster_client_launch PRIVATE
  $<BUILD_INTERFACE:muster_built_daemon> $<INSTALL_INTERFACE:muster_no_built_daemon>)
add_dependencies(muster musterd muster_no_built_daemon)

add_subdirectory(cli)
add_subdirectory(examples)

option(MUSTER_PYTHON "Build the Python module, as pyproject.toml does" OFF)
if(MUSTER_PYTHON)
  add_subdirectory(python)
endif()
