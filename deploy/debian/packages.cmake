# The Debian packages `muster` and `libmuster-dev`, which the target `packages`
# writes to dist/ in the build folder. They are for the release that built them.

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(CPACK_OUTPUT_FILE_PREFIX ${PROJECT_BINARY_DIR}/dist)
set(CPACK_PACKAGE_CONTACT "The muster project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "collectives for jobs that run on several workers")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
# Whatever the umask.
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

set(CPACK_DEBIAN_RUNTIME_PACKAGE_NAME muster)
set(CPACK_DEBIAN_RUNTIME_PACKAGE_SECTION science)
set(CPACK_DEBIAN_RUNTIME_DESCRIPTION
  "The daemon musterd and its systemd unit, the muster command, and a demo.")
set(CPACK_DEBIAN_RUNTIME_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_RUNTIME_PACKAGE_DEPENDS passwd)
set(CPACK_DEBIAN_RUNTIME_PACKAGE_CONTROL_EXTRA
  ${CMAKE_CURRENT_LIST_DIR}/postinst ${CMAKE_CURRENT_LIST_DIR}/prerm
  ${CMAKE_CURRENT_LIST_DIR}/postrm)
install(FILES systemd/musterd.service DESTINATION lib/systemd/system COMPONENT runtime)
install(FILES ../LICENSE RENAME copyright
  DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/muster COMPONENT runtime)
# These are compiled in, so no dependency brings their notices.
foreach(package libcli11-dev libxxhash-dev nlohmann-json3-dev)
  install(FILES /usr/share/doc/${package}/copyright RENAME ${package}.copyright OPTIONAL
    DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/muster COMPONENT runtime)
endforeach()

set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_NAME libmuster-dev)
set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_DEVELOPMENT_DESCRIPTION
  "The C++ SDK with its CMake package, and the .proto files.")
# gRPC's CMake package fails without the compiler's plugins.
string(JOIN ", " CPACK_DEBIAN_DEVELOPMENT_PACKAGE_DEPENDS "muster (= ${PROJECT_VERSION})"
  libabsl-dev libgrpc++-dev libhwy-dev libprotobuf-dev libssl-dev libyaml-cpp-dev
  protobuf-compiler-grpc)
install(FILES ../LICENSE RENAME copyright
  DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/libmuster-dev COMPONENT development)

include(CPack)

# CPack's own target, `package`, would first build every test.
add_custom_target(packages
  COMMAND ${CMAKE_CPACK_COMMAND} --config ${PROJECT_BINARY_DIR}/CPackConfig.cmake VERBATIM)
add_dependencies(packages musterd muster_command muster-demo ${libraries})
