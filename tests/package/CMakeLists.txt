muster_python_tests(package DEPENDS packages)

# The fetched copy is compiled as this build is, so that ccache has it already.
string(JOIN "|" options
  -DCMAKE_BUILD_TYPE=${CMAKE_BUILD_TYPE}
  "-DCMAKE_CXX_FLAGS_RELEASE=${CMAKE_CXX_FLAGS_RELEASE}"
  -DMUSTER_WERROR=${MUSTER_WERROR})
set_property(TEST package/consumer_test.py APPEND PROPERTY ENVIRONMENT
  "MUSTER_BUILD_OPTIONS=${options}")
