# Finds what muster is built with, or says in one sentence how to install it.

function(muster_lacks what)
  file(READ ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../debian/build-packages packages)
  string(REPLACE "\n" " " packages "${packages}")
  if(MUSTER_PYTHON)
    string(APPEND packages python3-dev)
  endif()
  # The leading space keeps CMake from breaking the line.
  message(FATAL_ERROR
    " muster needs ${what}, which on Debian comes with: sudo apt install ${packages}")
endfunction()

# As find_package(NAME ... REQUIRED).
macro(muster_find_package name)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    muster_lacks(${name})
  endif()
endmacro()

# Before project(), whose own error would name no package.
if(NOT CMAKE_CXX_COMPILER AND NOT CMAKE_TOOLCHAIN_FILE)
  separate_arguments(given UNIX_COMMAND "$ENV{CXX}")
  find_program(compiler NAMES ${given} c++ g++ clang++ PATHS ENV PATH NO_CACHE)
  if(NOT compiler)
    muster_lacks("a C++ compiler")
  endif()
endif()
