muster_python_tests(launchers DEPENDS programs)
