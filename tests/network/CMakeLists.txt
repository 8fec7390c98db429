muster_python_tests(network DEPENDS programs)
