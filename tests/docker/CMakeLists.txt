muster_python_test(docker_test SUITE docker COMMAND main.py DEPENDS packages test_replica)
