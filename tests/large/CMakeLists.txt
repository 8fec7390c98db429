muster_test(large_test SUITE large SOURCES large_test.cc LIBRARIES testbed)
