foreach(name IN ITEMS metrics_test names_test trace_test)
  muster_python_test(${name} SUITE monitoring COMMAND -m unittest ${name} DEPENDS programs)
endforeach()
