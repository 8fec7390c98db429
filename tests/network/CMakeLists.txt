foreach(name IN ITEMS addresses_test diagnosis_test stalls_test)
  muster_python_test(network_${name} SUITE network COMMAND -m unittest ${name} DEPENDS programs)
endforeach()
