cmake_minimum_required(VERSION 3.25)
include(${CMAKE_CURRENT_LIST_DIR}/deploy/cmake/dependencies.cmake)
project(muster VERSION 0.2.0 LANGUAGES C CXX)

option(MUSTER_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MUSTER_INSTALL "Add the rules that install and package muster" ${PROJECT_IS_TOP_LEVEL})
option(MUSTER_WERROR "Treat compiler warnings as errors" OFF)
option(MUSTER_FUZZ "Link the fuzz targets with libFuzzer (needs Clang)" OFF)
set(MUSTER_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Most of the time of compiling a file goes into the libraries' headers, so a target's files
# are compiled in batches.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# GCC takes each move of a part-filled absl::InlinedVector for a read of unset memory.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>
                    $<$<BOOL:${MUSTER_WERROR}>:-Werror>)
# Within a project that has chosen no build type.
add_compile_options($<$<CONFIG:>:-O2>)
if(MUSTER_SANITIZE)
  add_compile_options(-fsanitize=${MUSTER_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${MUSTER_SANITIZE})
endif()

find_package(Threads REQUIRED)
muster_find_package(absl CONFIG)

# A static library whose headers are included by their path from the root.
function(muster_library name)
  add_library(${name} STATIC ${ARGN})
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_compile_features(${name} PUBLIC cxx_std_20)
endfunction()

# muster_layer(FOLDER [PUBLIC use...] [PRIVATE use...] [WITHOUT file...])
# Makes a library of a folder's sources: muster_collectives_cpu for collectives/cpu. A use
# is a folder beside it, a folder's path from the root, or a target. The folder may include
# only what it uses and what those use in public, and .ci/layering checks that.
function(muster_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "PUBLIC;PRIVATE;WITHOUT")
  file(RELATIVE_PATH here ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  set(arg_NAME ${folder})
  foreach(list arg_NAME arg_PUBLIC arg_PRIVATE)
    list(TRANSFORM ${list} PREPEND ${here}/ REGEX "^[a-z]+$")
    list(TRANSFORM ${list} PREPEND muster_ REGEX /)
    list(TRANSFORM ${list} REPLACE / _)
  endforeach()
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${folder}/*.cc)
  list(TRANSFORM arg_WITHOUT PREPEND ${folder}/)
  list(REMOVE_ITEM sources ${arg_WITHOUT})
  muster_library(${arg_NAME} ${sources})
  target_link_libraries(${arg_NAME} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

add_custom_target(programs)

add_subdirectory(proto)
add_subdirectory(collectives)
add_subdirectory(cluster)
add_subdirectory(server)
add_subdirectory(client)

if(MUSTER_INSTALL)
  add_subdirectory(deploy)
endif()

if(MUSTER_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
