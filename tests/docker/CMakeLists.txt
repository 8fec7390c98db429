muster_python_tests(docker MAIN main.py DEPENDS packages test_replica)
