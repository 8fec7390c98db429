# A user's project. It takes muster from the git URL MUSTER_URL or, without one,
# finds it installed.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(MUSTER_URL)
  include(FetchContent)
  FetchContent_Declare(muster GIT_REPOSITORY ${MUSTER_URL} GIT_TAG main)
  FetchContent_MakeAvailable(muster)
else()
  find_package(muster 0.1 REQUIRED)
endif()

add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE muster::muster)
