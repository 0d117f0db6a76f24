find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_engine NB_SUPPRESS_WARNINGS engine.cpp exchange.cpp lookups.cpp optimizers.cpp tables.cpp
  serving.cpp transfer.cpp)
nanobind_add_module(_features NB_SUPPRESS_WARNINGS features.cpp)
foreach(module _engine _features)
  target_link_libraries(${module} PRIVATE hashbag)
  install(TARGETS ${module} LIBRARY DESTINATION hashbag COMPONENT python)
endforeach()
