muster_python_tests(interop DEPENDS programs)
