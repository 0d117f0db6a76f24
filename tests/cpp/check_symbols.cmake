# Fails if a kernel variant defines a function that the linker could hand to callers on a lesser CPU.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECT}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
if(NOT symbols MATCHES "${VARIANT}8kKernels")
  message(FATAL_ERROR "${OBJECT} has no table of kernels")
endif()
string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
list(FILTER functions EXCLUDE REGEX "${VARIANT}|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "Functions outside the ${VARIANT} namespace: ${functions}")
endif()
