muster_test(large_test SUITE large SOURCES large_test.cc LIBRARIES testbed)

add_test(NAME thousand_workers COMMAND sim_test --gtest_brief=1 --gtest_filter=Sim.AThousandWorkers)
set_tests_properties(thousand_workers PROPERTIES LABELS large TIMEOUT 900)
muster_add_to_suite(large sim_test)
