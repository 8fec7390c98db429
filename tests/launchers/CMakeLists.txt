foreach(name IN ITEMS mpiexec_test pods_test)
  muster_python_test(${name} SUITE launchers COMMAND -m unittest ${name} DEPENDS programs)
endforeach()
