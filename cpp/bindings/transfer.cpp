// Binds what checkpoints need of a store: its tables in chunks, and their changes since a save.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "optimizers.h"

namespace hashbag::python {
namespace {

using namespace nb::literals;

template <typename T, size_t kDimensions = 2>
using Buffer = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using States = std::vector<std::tuple<StoreOptimizer*, size_t, Buffer<float>>>;
using Chunk = std::pair<size_t, std::optional<size_t>>;

template <typename T>
T* column(const Buffer<T>& buffer, size_t rows, size_t width) {
  if (buffer.shape(0) != rows || buffer.shape(1) != width) {
    reject("a column must have shape (", rows, ", ", width, "), but has (", buffer.shape(0), ", ",
           buffer.shape(1), ")");
  }
  return buffer.data();
}

Columns columns_of(const SharedStore& shared, size_t t, const Buffer<Id, 1>& ids,
                   const Buffer<uint8_t>& weights, const std::optional<Buffer<int64_t>>& uses,
                   const States& states) {
  const size_t rows = ids.size();
  Columns columns{
      {ids.data(), rows},
      reinterpret_cast<std::byte*>(column(weights, rows, shared.store.table(t).weights().row_bytes())),
      uses ? column(*uses, rows, 2) : nullptr};
  for (const auto& [part, position, values] : states) {
    if (part == nullptr || &part->shared != &shared || part->optimizer.tables().at(position) != t)
      reject("an optimizer's state is of another table");
    Matrix& matrix = part->optimizer.state(position);
    columns.states.push_back({&matrix, column(values, rows, matrix.width())});
  }
  return columns;
}

std::span<Admission::Count> counts_of(const Buffer<int64_t>& buffer) {
  static_assert(sizeof(Admission::Count) == 3 * sizeof(int64_t));
  return {reinterpret_cast<Admission::Count*>(column(buffer, buffer.shape(0), 3)), buffer.shape(0)};
}

Chunk export_rows(const SharedStore& self, size_t t, size_t cursor, bool changed_only,
                  const Buffer<Id, 1>& ids, const Buffer<uint8_t>& weights,
                  const std::optional<Buffer<int64_t>>& uses, const States& states) {
  const auto [count, next] = self.reading([&](const Store& store) {
    return Transfer::export_rows(store.table(t), cursor, changed_only,
                                 columns_of(self, t, ids, weights, uses, states));
  });
  return {count, next};
}

void import_rows(SharedStore& self, size_t t, const Buffer<Id, 1>& ids, const Buffer<uint8_t>& weights,
                 const std::optional<Buffer<int64_t>>& uses, const States& states) {
  self.writing([&](Store& store) {
    Transfer::import_rows(store.table(t), columns_of(self, t, ids, weights, uses, states));
  });
}

Chunk export_counts(const SharedStore& self, size_t t, size_t cursor, const Buffer<int64_t>& out) {
  const auto [count, next] = self.reading(
      [&](const Store& store) { return Transfer::export_counts(store.table(t), cursor, counts_of(out)); });
  return {count, next};
}

void import_counts(SharedStore& self, size_t t, const Buffer<int64_t>& counts) {
  self.writing([&](Store& store) { Transfer::import_counts(store.table(t), counts_of(counts)); });
}

Capsule erased(const SharedStore& self, size_t t) {
  auto [pages, count] = self.reading([&](const Store& store) {
    const std::span<const Id> ids = store.table(t).erased();
    Pages out(ids.size_bytes());
    std::ranges::copy(ids, out.as<Id>());
    return std::pair(std::move(out), ids.size());
  });
  Id* data = pages.as<Id>();
  return capsule_of(data, {count}, owner_of(std::move(pages)));
}

}  // namespace

void bind_transfer(nb::class_<SharedStore>& store) {
  store
      .def("export_rows", export_rows, "table"_a, "cursor"_a, "changed_only"_a, "ids"_a.noconvert(),
           "weights"_a.noconvert(), "uses"_a.noconvert().none(), "states"_a.noconvert())
      .def("import_rows", import_rows, "table"_a, "ids"_a.noconvert(), "weights"_a.noconvert(),
           "uses"_a.noconvert().none(), "states"_a.noconvert())
      .def("export_counts", export_counts, "table"_a, "cursor"_a, "out"_a.noconvert())
      .def("import_counts", import_counts, "table"_a, "counts"_a.noconvert())
      .def("erased", erased)
      .def("reset", [](SharedStore& self, size_t t, uint64_t seed,
                       uint64_t steps) { self.writing([&](Store& s) { s.table(t).reset(seed, steps); }); })
      .def("steps", [](const SharedStore& self,
                       size_t t) { return self.reading([&](const Store& s) { return s.table(t).steps(); }); })
      .def("mark_saved",
           [](SharedStore& self, size_t t, uint64_t token) {
             self.writing([&](Store& s) { s.table(t).mark_saved(token); });
           })
      .def("saved_as", [](const SharedStore& self, size_t t) {
        return self.reading([&](const Store& s) { return s.table(t).saved_as(); });
      });
}

}  // namespace hashbag::python
