// Binds lookups and their backward passes.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "engine.h"

namespace hashbag::python {
namespace {

using namespace nb::literals;

using Lengths = nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Gradient = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
/// One for a pooled lookup; one for each output of an unpooled lookup.
using Gradients = std::vector<std::optional<Gradient>>;

struct Record {
  std::shared_ptr<const Lookup> lookup;
};

/// Returns the values, as one matrix or as one for each output, and what the backward pass needs.
nb::tuple lookup(const SharedStore& self, const Wiring& wiring, const Vector<Id>& ids, const Lengths& lengths,
                 bool is_offsets, const std::optional<Vector<float>>& weights, std::optional<int64_t> samples,
                 bool pooled, bool training, bool for_backward) {
  Batch batch{.ids = span_of(ids), .lengths = {}, .is_offsets = is_offsets, .samples = samples};
  if (weights) batch.weights = span_of(*weights);
  if (lengths.dtype() == nb::dtype<int32_t>()) {
    batch.lengths = std::span(static_cast<const int32_t*>(lengths.data()), lengths.size());
  } else if (lengths.dtype() == nb::dtype<int64_t>()) {
    batch.lengths = std::span(static_cast<const int64_t*>(lengths.data()), lengths.size());
  } else {
    throw nb::type_error("lengths must be int32 or int64");
  }

  const std::shared_ptr<Lookup> done = self.reading(
      [&](const Store& store) { return store.lookup(wiring, batch, {pooled, training, for_backward}); });
  Scratch<float> values = done->take_values();
  float* data = values.data();
  const nb::capsule owner = owner_of(std::move(values));
  nb::list outputs;
  if (pooled) {
    outputs.append(capsule_of(data, {done->samples(), done->width()}, owner));
  } else {
    for (const Lookup::Output& output : done->outputs()) {
      outputs.append(capsule_of(data + output.offset, {output.bag_count, output.dim}, owner));
    }
  }
  return nb::make_tuple(outputs, for_backward ? nb::cast(Record{done}) : nb::none());
}

Strided strided(const std::optional<Gradient>& gradient, size_t rows, size_t columns) {
  if (!gradient) return {};
  if (gradient->shape(0) != rows || gradient->shape(1) != columns ||
      (rows > 0 && columns > 1 && gradient->stride(1) != 1)) {
    reject("a gradient must have the shape of its output, with adjacent columns");
  }
  return {gradient->data(), static_cast<size_t>(gradient->stride(0))};
}

std::vector<Strided> by_output(const Lookup& lookup, const Gradients& gradients) {
  if (lookup.options().pooled)
    return lookup.split(strided(gradients.at(0), lookup.samples(), lookup.width()));
  std::vector<Strided> parts;
  parts.reserve(gradients.size());
  for (const Lookup::Output& output : lookup.outputs()) {
    parts.push_back(strided(gradients.at(parts.size()), output.bag_count, output.dim));
  }
  return parts;
}

/// Returns whether any table's kept gradient has overflowed.
bool backward(SharedStore& self, const Record& record, const Gradients& gradients) {
  const std::vector<Strided> parts = by_output(*record.lookup, gradients);
  return self.writing([&](Store& store) {
    store.backward(record.lookup, parts);
    return std::ranges::any_of(store.gradients(), &TableGradient::overflowed);
  });
}

Capsule weight_gradients(const SharedStore& self, const Record& record, const Gradients& gradients) {
  const Lookup& lookup = *record.lookup;
  const std::vector<Strided> parts = by_output(lookup, gradients);
  Scratch<float> out(lookup.batch_ids());
  float* data = out.data();
  self.reading([&](const Store& store) { lookup.weight_gradients(store.tables(), parts, data); });
  return capsule_of(data, {lookup.batch_ids()}, owner_of(std::move(out)));
}

}  // namespace

void bind_lookups(nb::module_& m, nb::class_<SharedStore>& store) {
  const nb::class_<Wiring> wiring(m, "Wiring");
  const nb::class_<Record> record(m, "Record");
  store
      .def("wire", [](const SharedStore& self,
                      std::vector<std::string> keys) { return self.store.wire(std::move(keys)); })
      .def("lookup", lookup, "wiring"_a, "ids"_a.noconvert(), "lengths"_a.noconvert(), "is_offsets"_a,
           "weights"_a.noconvert().none(), "samples"_a.none(), "pooled"_a, "training"_a, "for_backward"_a)
      .def("backward", backward, "record"_a, "gradients"_a.noconvert())
      .def("weight_gradients", weight_gradients, "record"_a, "gradients"_a.noconvert());
}

}  // namespace hashbag::python
