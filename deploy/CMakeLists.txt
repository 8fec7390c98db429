# What `cmake --install` puts where. The component `runtime` is the programs,
# and `development` is what find_package(muster) needs.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS musterd muster_command muster-demo COMPONENT runtime)

# A static library carries none of those below it, so they are installed too.
set(libraries "")
set(unvisited muster)
while(unvisited)
  list(POP_FRONT unvisited library)
  if(TARGET ${library} AND NOT library IN_LIST libraries)
    list(APPEND libraries ${library})
    get_target_property(links ${library} INTERFACE_LINK_LIBRARIES)
    list(FILTER links EXCLUDE REGEX BUILD_INTERFACE)
    string(REGEX MATCHALL "muster_[a-z0-9_]+" below "${links}")
    list(APPEND unvisited ${below})
  endif()
endwhile()
foreach(library IN LISTS libraries)
  string(REGEX REPLACE "^muster_" "internal_" name ${library})
  set_target_properties(${library} PROPERTIES EXPORT_NAME ${name})
endforeach()

install(TARGETS ${libraries} EXPORT muster-targets
  ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR}/muster COMPONENT development
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ../client/include/ ../collectives/include/
  TYPE INCLUDE COMPONENT development)
install(DIRECTORY ../proto/muster
  DESTINATION ${CMAKE_INSTALL_DATADIR}/muster/proto COMPONENT development)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/muster)
write_basic_package_version_file(muster-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT muster-targets NAMESPACE muster::
  DESTINATION ${package_folder} COMPONENT development)
install(FILES cmake/muster-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/muster-config-version.cmake
  DESTINATION ${package_folder} COMPONENT development)

if(PROJECT_IS_TOP_LEVEL)
  include(debian/packages.cmake)
endif()
