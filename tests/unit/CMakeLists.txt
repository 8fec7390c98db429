muster_test(cluster_file_test SUITE unit SOURCES cluster_file_test.cc LIBRARIES muster_cluster)
