// The module hashbag._features: text to samples, synthetic clicks, the held-out split and the metrics.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <span>
#include <utility>

#include "hashbag/cpu/parallel.h"
#include "hashbag/features/clicks.h"
#include "hashbag/features/encode.h"
#include "hashbag/features/metrics.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace hashbag::features;

namespace {

template <typename T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <typename T>
std::span<T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

template <typename T>
const T& capsule_content(const nb::capsule& capsule, const char* name) {
  const void* content = PyCapsule_GetPointer(capsule.ptr(), name);
  if (content == nullptr) throw nb::python_error();
  return *static_cast<const T*>(content);
}

Encoded encode_batch(const nb::capsule& schema, const nb::capsule& array, size_t label_column,
                     std::vector<size_t> dense_columns, std::vector<size_t> sparse_columns,
                     const Array<float>& labels, const Array<float>& dense, const Array<int64_t>& ids,
                     int threads) {
  const TextBatch batch = view_text_batch(capsule_content<ArrowSchema>(schema, "arrow_schema"),
                                          capsule_content<ArrowArray>(array, "arrow_array"));
  const nb::gil_scoped_release release;
  hashbag::set_num_threads(threads);
  return encode(batch, {label_column, std::move(dense_columns), std::move(sparse_columns)},
                {span_of(labels), span_of(dense), span_of(ids)});
}

void fill_clicks(uint64_t seed, uint64_t first, const Array<float>& labels, const Array<float>& dense,
                 const Array<int64_t>& ids, int threads) {
  hashbag::set_num_threads(threads);
  generate_clicks(seed, first, {span_of(labels), span_of(dense), span_of(ids)});
}

void mark_held_out(uint64_t first, double fraction, const Array<bool>& out) {
  for (bool& held_out : span_of(out)) held_out = is_held_out(first++, fraction);
}

template <auto metric>
std::optional<double> score(const Array<const float>& scores, const Array<const float>& labels) {
  return metric(span_of(scores), span_of(labels));
}

}  // namespace

NB_MODULE(_features, m) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;

  nb::enum_<Fault>(m, "Fault")
      .value("LABEL", Fault::kLabel)
      .value("NUMBER", Fault::kNumber)
      .value("LINE_BREAK", Fault::kLineBreak);
  nb::class_<BadCell>(m, "BadCell")
      .def_ro("row", &BadCell::row)
      .def_ro("column", &BadCell::column)
      .def_ro("fault", &BadCell::fault);
  nb::class_<Encoded>(m, "Encoded")
      .def_ro("samples", &Encoded::samples)
      .def_ro("bad_cell", &Encoded::bad_cell);

  m.def("encode", &encode_batch, "schema"_a, "array"_a, "label_column"_a, "dense_columns"_a,
        "sparse_columns"_a, "labels"_a.noconvert(), "dense"_a.noconvert(), "ids"_a.noconvert(), "threads"_a);
  m.def("generate_clicks", &fill_clicks, "seed"_a, "first"_a, "labels"_a.noconvert(), "dense"_a.noconvert(),
        "ids"_a.noconvert(), "threads"_a, without_gil);
  m.def("mark_held_out", &mark_held_out, "first"_a, "fraction"_a, "out"_a.noconvert(), without_gil);
  m.def("auc", &score<auc>, "scores"_a.noconvert(), "labels"_a.noconvert(), without_gil);
  m.def("log_loss", &score<log_loss>, "logits"_a.noconvert(), "labels"_a.noconvert(), without_gil);
}
