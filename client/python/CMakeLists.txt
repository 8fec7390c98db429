# pyproject.toml builds this, and installs the component `python` into a wheel.
muster_find_package(Python 3.11 COMPONENTS Interpreter Development.Module NumPy
                                OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3 CONFIG REQUIRED)

# nanobind's own library is made in this folder too, and is not held to our warnings.
get_directory_property(warnings COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")

file(GLOB sources CONFIGURE_DEPENDS native/*.cc)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN muster ${sources})
set_target_properties(_native PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(_native PRIVATE ${warnings})
target_compile_definitions(_native PRIVATE MUSTER_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE muster muster_client_strategy)
target_include_directories(_native SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  include(${PROJECT_SOURCE_DIR}/deploy/wheel/contents.cmake)
endif()
