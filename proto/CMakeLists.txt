# A current Protocol Buffers has its own package file; Debian's has none.
find_package(Protobuf CONFIG QUIET GLOBAL)
if(NOT Protobuf_FOUND)
  muster_find_package(Protobuf GLOBAL)
endif()
# Debian has the programs in packages of their own, without which gRPC's file fails.
find_program(MUSTER_GRPC_PLUGIN grpc_cpp_plugin)
if(NOT TARGET protobuf::protoc OR NOT (MUSTER_GRPC_PLUGIN OR gRPC_DIR OR gRPC_ROOT))
  muster_lacks("protoc and its plugin for gRPC")
endif()
muster_find_package(gRPC CONFIG GLOBAL)

set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_custom_target(muster_proto_sources)

# muster_proto_library(NAME [GRPC] STEMS ...): the messages of some .proto files
# or, with GRPC, their services.
function(muster_proto_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg GRPC "" STEMS)
  if(arg_GRPC)
    set(suffix grpc.pb)
    set(flags --grpc_out=${generated}
              --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  else()
    set(suffix pb)
    set(flags --cpp_out=${generated})
  endif()
  foreach(stem IN LISTS arg_STEMS)
    list(APPEND protos ${CMAKE_CURRENT_SOURCE_DIR}/${stem}.proto)
    list(APPEND outputs ${generated}/${stem}.${suffix}.cc ${generated}/${stem}.${suffix}.h)
  endforeach()
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} ${flags} ${protos}
    DEPENDS ${protos}
    COMMENT "Generating the sources of ${name}")
  add_custom_target(${name}_sources DEPENDS ${outputs})
  add_dependencies(muster_proto_sources ${name}_sources)
  add_library(${name} STATIC ${outputs})
  add_dependencies(${name} ${name}_sources)
  target_include_directories(${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
  target_compile_options(${name} PRIVATE -w)
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf)
  if(arg_GRPC)
    target_link_libraries(${name} PUBLIC gRPC::grpc++)
  else()
    # Each file of messages has private names that the others have too.
    set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  endif()
endfunction()

muster_proto_library(muster_client_messages
  STEMS etcd/etcd muster/v1/call muster/v1/status muster/v1/worker)
muster_proto_library(muster_daemon_messages
  STEMS muster/v1/peer muster/v1/resolver grpc/health/v1/health)
target_link_libraries(muster_daemon_messages PUBLIC muster_client_messages)

# Clients call by method name, and need no generated stubs.
muster_proto_library(muster_services GRPC
  STEMS muster/v1/worker muster/v1/peer muster/v1/resolver grpc/health/v1/health)
target_link_libraries(muster_services PUBLIC muster_daemon_messages)

# The shared-memory side of the contract.
muster_layer(shm PUBLIC absl::time)
