#include <nanobind/nanobind.h>

NB_MODULE(_features, m) {}
