muster_test_folder(collectives_test collectives QUICK SUITE cluster LIBRARIES testbed)
muster_test_folder(faults_test faults SUITE cluster LIBRARIES testbed)
muster_test_folder(jobs_test jobs SUITE cluster LIBRARIES testbed)
muster_test_folder(strategy_test strategy QUICK SUITE cluster LIBRARIES testbed)
