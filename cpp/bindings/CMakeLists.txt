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

if(HASHBAG_EMULATOR)
  set(back_end emulated)
  target_sources(_engine PRIVATE ${PROJECT_SOURCE_DIR}/tests/devices/controls.cpp)
elseif(TARGET hashbag_cuda)
  set(back_end cuda)
endif()
if(back_end)
  target_sources(_engine PRIVATE cuda.cpp)
  target_link_libraries(_engine PRIVATE hashbag_${back_end})
  set_property(SOURCE engine.cpp PROPERTY COMPILE_DEFINITIONS HASHBAG_BACK_END="${back_end}")
endif()
