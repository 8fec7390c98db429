# What goes into the wheel besides the Python sources: the component `python`.

if(NOT MUSTER_CUDA OR NOT MUSTER_CUDA_INCLUDE_DIR OR NOT MUSTER_NCCL_INCLUDE_DIR)
  message(FATAL_ERROR "Every wheel supports GPUs, so it needs the headers of CUDA and NCCL. "
    "They are among the build requirements in pyproject.toml.")
endif()

# One file of each library that is compiled in, and is not from PyPI.
find_file(MUSTER_CLI11_HEADER CLI/CLI.hpp REQUIRED)
find_file(MUSTER_JSON_HEADER nlohmann/json.hpp REQUIRED)
find_file(MUSTER_HIGHWAY_HEADER hwy/highway.h REQUIRED)
set(headers ${MUSTER_CLI11_HEADER} ${MUSTER_JSON_HEADER} ${MUSTER_HIGHWAY_HEADER}
  ${MUSTER_XXHASH_INCLUDE_DIR}/xxhash.h)
list(TRANSFORM headers REPLACE .+ "--header \"\\0\"")
list(JOIN headers " " headers)

install(TARGETS _native musterd muster_command DESTINATION muster COMPONENT python EXCLUDE_FROM_ALL)
install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
  \"${Python_EXECUTABLE}\" -B \"${CMAKE_CURRENT_LIST_DIR}/bundle.py\" ${headers}
  \"\${CMAKE_INSTALL_PREFIX}/muster\" \"${SKBUILD_METADATA_DIR}/licenses\"
  \"$<TARGET_FILE:_native>\" \"$<TARGET_FILE:musterd>\" \"$<TARGET_FILE:muster_command>\")"
  COMPONENT python EXCLUDE_FROM_ALL)
