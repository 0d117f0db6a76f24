// Binds lookups and their backward passes.
#include "lookups.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

namespace hashbag::python {
namespace {

using namespace nb::literals;

struct Record {
  std::shared_ptr<Lookup> lookup;
  Forecast forecast{};
};

/// Does all of a lookup that a later change to the tables cannot spoil. It holds the lock for one output at a
/// time, so that it hardly delays a step.
Record prepare(const SharedStore& self, const Wiring& wiring, const HeldBatch& batch, bool pooled,
               bool trains) {
  const Working working;
  self.check_process();
  const std::span<const Table> tables = self.store.tables();
  Record record{std::make_shared<Lookup>(tables, wiring, batch, LookupOptions{pooled, trains, true})};
  std::vector<bool> skipped(tables.size());
  bool cached = false;
  for (uint32_t o = 0; o < record.lookup->outputs().size(); ++o) {
    const uint32_t t = record.lookup->outputs()[o].table;
    const std::shared_lock lock(self.index_mutex);
    record.lookup->find(tables[t], o);
    cached |= tables[t].values().cache() != nullptr;
    skipped[t] = tables[t].frozen() || tables[t].device() != nullptr ||
                 tables[t].config().evicts();  // each eviction voids a plan
  }
  if (cached) {
    const std::shared_lock lock(self.mutex);
    self.store.fill_cache(*record.lookup);
  }
  if (trains) record.forecast = forecast(record.lookup, skipped);
  return record;
}

/// Returns the values, and what the backward pass needs.
nb::tuple lookup(const SharedStore& self, const Wiring& wiring, const HeldBatch& batch, bool pooled,
                 bool training, bool for_backward) {
  const std::shared_ptr<Lookup> done = self.reading(
      [&](const Store& store) { return store.lookup(wiring, batch, {pooled, training, for_backward}); });
  return nb::make_tuple(outputs_of(*done, done->take_values()),
                        for_backward ? nb::cast(Record{done}) : nb::none());
}

nb::list finish(const SharedStore& self, Record& record, bool training) {
  self.reading([&](const Store& store) { record.lookup->run(store.tables(), training); });
  return outputs_of(*record.lookup, record.lookup->take_values());
}

/// The batch must stay as it is until the lookup is finished.
Record begin(const SharedStore& self, const Wiring& wiring, const HeldBatch& batch, bool pooled,
             bool for_backward) {
  const Working working;
  return {std::make_shared<Lookup>(self.store.tables(), wiring, batch,
                                   LookupOptions{pooled, false, for_backward})};
}

void finish_into(const SharedStore& self, Record& record, bool training, const DeviceVector<float>& out) {
  float* values = room_for(record.lookup->floats(), out);
  self.reading([&](const Store& store) { record.lookup->run(store.tables(), training, values); });
}

/// Returns whether any table's kept gradient has overflowed.
bool backward(SharedStore& self, Record& record, const Gradients& gradients) {
  const std::vector<Strided> parts = by_output(*record.lookup, gradients);
  return self.with_gradients([&](Store& store) {
    store.backward(record.lookup, parts, std::exchange(record.forecast, {}));
    return std::ranges::any_of(store.gradients(), &TableGradient::overflowed);
  });
}

Capsule weight_gradients(const SharedStore& self, const Record& record, const Gradients& gradients) {
  const Lookup& lookup = *record.lookup;
  const std::vector<Strided> parts = by_output(lookup, gradients);
  return per_id(lookup, [&](float* out) {
    self.reading([&](const Store& store) { lookup.weight_gradients(store.tables(), parts, out); });
  });
}

}  // namespace

HeldBatch::HeldBatch(Vector<Id> given_ids, Lengths given_lengths, bool offsets,
                     std::optional<Vector<float>> given_weights, std::optional<int64_t> stated_samples)
    : Batch{.ids = span_of(given_ids),
            .lengths = lengths_of(given_lengths),
            .is_offsets = offsets,
            .samples = stated_samples},
      ids_(std::move(given_ids)),
      lengths_(std::move(given_lengths)),
      weights_(std::move(given_weights)) {
  if (weights_) weights = span_of(*weights_);
}

nb::list outputs_of(const Layout& layout, Scratch<float> values) {
  float* data = values.data();
  const nb::capsule owner = owner_of(std::move(values));
  nb::list outputs;
  if (layout.pooled()) {
    outputs.append(capsule_of(data, {layout.samples(), layout.width()}, owner));
  } else {
    for (const Output& output : layout.outputs()) {
      outputs.append(capsule_of(data + output.offset, {output.bag_count, output.dim}, owner));
    }
  }
  return outputs;
}

float* room_for(size_t count, const DeviceVector<float>& out) {
  if (out.size() != count) reject("there is room for ", out.size(), " values, but ", count, " are needed");
  return out.data();
}

Strided strided(const std::optional<Gradient>& gradient, size_t rows, size_t columns) {
  if (!gradient) return {};
  if (gradient->shape(0) != rows || gradient->shape(1) != columns ||
      (rows > 0 && columns > 1 && gradient->stride(1) != 1)) {
    reject("a gradient must have the shape of its output, with adjacent columns");
  }
  return {gradient->data(), static_cast<size_t>(gradient->stride(0))};
}

void bind_lookups(nb::module_& m, nb::class_<SharedStore>& store) {
  const nb::class_<Wiring> wiring(m, "Wiring");
  nb::class_<Record>(m, "Record").def("matrices", [](const Record& self) {
    return matrices_of(*self.lookup);
  });
  nb::class_<HeldBatch>(m, "Batch")
      .def(nb::init<Vector<Id>, Lengths, bool, std::optional<Vector<float>>, std::optional<int64_t>>(),
           "ids"_a.noconvert(), "lengths"_a.noconvert(), "is_offsets"_a, "weights"_a.noconvert().none(),
           "samples"_a.none())
      .def("copy",
           [](const HeldBatch& self) {
             const Working working;
             return HeldBatch(std::make_shared<const BatchCopy>(self));
           })
      .def("matches", [](const HeldBatch& self, const HeldBatch& other) {
        const Working working;
        return same_content(self, other);
      });
  store
      .def("wire", [](const SharedStore& self,
                      std::vector<std::string> keys) { return self.store.wire(std::move(keys)); })
      .def("wire_chosen",
           [](const SharedStore& self, std::vector<std::string> keys, const std::vector<uint32_t>& chosen) {
             return self.store.wire(std::move(keys), chosen);
           })
      .def("lookup", lookup)
      .def("begin", begin, nb::keep_alive<0, 3>())
      .def("finish_into", finish_into, "record"_a, "training"_a, "out"_a.noconvert())
      .def("prepare", prepare)
      .def("finish", finish)
      .def("backward", backward, "record"_a, "gradients"_a.noconvert())
      .def("weight_gradients", weight_gradients, "record"_a, "gradients"_a.noconvert());
}

}  // namespace hashbag::python
