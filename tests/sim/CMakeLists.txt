# Calls and their right results. The fuzzers and unit tests use this too.
muster_library(muster_scripts script.cc)
target_link_libraries(muster_scripts PUBLIC muster_collectives_agreement)

muster_library(muster_simulator
  audit.cc
  daemon.cc
  etcd.cc
  folding.cc
  replica.cc
  scenario.cc
  simulation.cc
  traffic.cc
  wire.cc)
target_link_libraries(muster_simulator PUBLIC muster_scripts muster_server_worker)

muster_test(sim_test QUICK SUITE sim
  SOURCES families.cc planted_bugs_test.cc sim_test.cc traffic_test.cc
  LIBRARIES muster_simulator)
set_tests_properties(sim_test PROPERTIES ENVIRONMENT GTEST_FILTER=-Sim.AThousandWorkers)

add_executable(sim_traffic traffic_main.cc)
target_link_libraries(sim_traffic PRIVATE muster_simulator)
set_target_properties(sim_traffic PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(sim_suite sim_traffic)

muster_test(threads_test SUITE threads SOURCES threads_test.cc
  LIBRARIES muster_proto_shm muster_scripts muster_server_worker Threads::Threads)
