// Binds a store's construction, and the reading and writing of its rows.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "engine.h"

namespace hashbag::python {
namespace {

using namespace nb::literals;

void check_shape(const Table& table, const Vector<Id>& ids, const Matrix& to, const Rows& values) {
  if (values.shape(0) != ids.size() || values.shape(1) != to.width()) {
    reject("table \"", table.config().name, "\": ", ids.size(), " ids need rows of shape (", ids.size(), ", ",
           to.width(), "), but got (", values.shape(0), ", ", values.shape(1), ")");
  }
}

void make_config(TableConfig* self, std::string name, int64_t dim, std::vector<std::string> features,
                 bool mean, double init_min, double init_max, std::optional<int64_t> hash_size,
                 std::optional<int64_t> max_rows, Format format, int64_t admit_after, Evict evict,
                 std::optional<int64_t> ttl_steps, const Memory& memory, uint64_t reserve, bool cacheable,
                 std::optional<uint64_t> seed) {
  new (self) TableConfig{std::move(name),
                         dim,
                         std::move(features),
                         mean ? Pooling::kMean : Pooling::kSum,
                         static_cast<float>(init_min),
                         static_cast<float>(init_max),
                         hash_size,
                         max_rows,
                         seed,
                         format,
                         admit_after,
                         evict,
                         ttl_steps,
                         memory,
                         reserve,
                         cacheable};
}

Capsule ids(const SharedStore& self, size_t t) {
  auto [pages, count] = self.reading([&](const Store& store) {
    const Table& table = store.table(t);
    Pages out(table.size() * sizeof(Id));
    table.ids(out.as<Id>());
    return std::pair(std::move(out), table.size());
  });
  Id* data = pages.as<Id>();
  return capsule_of(data, {count}, owner_of(std::move(pages)));
}

nb::dict stats(const SharedStore& self, size_t t) {
  const TableStats stats = self.reading([&](const Store& store) { return store.table(t).stats(); });
  nb::dict result;
  result["rows"] = stats.rows;
  result["dim"] = self.store.table(t).dim();
  result["weight_bytes"] = stats.weight_bytes;
  result["state_bytes"] = stats.state_bytes;
  result["index_bytes"] = stats.index_bytes;
  result["policy_bytes"] = stats.policy_bytes;
  result["waiting"] = stats.waiting;
  result["admitted"] = stats.admitted;
  result["refused"] = stats.refused;
  result["evicted"] = stats.evicted;
  result["expired"] = stats.expired;
  result["cache_reads"] = stats.cache_reads;
  result["cache_misses"] = stats.cache_misses;
  result["cache_bytes"] = stats.cache_bytes;
  return result;
}

}  // namespace

Capsule SharedStore::read(size_t t, const Vector<Id>& ids, const Matrix& from) const {
  Pages pages = reading([&](const Store& tables) {
    Pages out(ids.size() * from.width() * sizeof(float));
    tables.table(t).read(span_of(ids), from, out.as<float>());
    return out;
  });
  auto* data = pages.as<float>();
  return capsule_of(data, {ids.size(), from.width()}, owner_of(std::move(pages)));
}

void SharedStore::assign(const std::vector<uint32_t>& tables, Optimizer* optimizer,
                         const std::vector<Vector<Id>>& ids, const std::vector<Rows>& rows,
                         Assignment::Others others) {
  writing([&](Store& /*store*/) {
    std::vector<Assignment> assignments;
    assignments.reserve(tables.size());
    for (size_t i = 0; i < tables.size(); ++i) {
      Table& table = store.table(tables[i]);
      Matrix& to = optimizer != nullptr ? optimizer->state(i) : table.weights();
      check_shape(table, ids.at(i), to, rows.at(i));
      assignments.emplace_back(table, span_of(ids[i]), to, others);
    }
    for (size_t i = 0; i < tables.size(); ++i) assignments[i].apply(rows[i].data());
  });
}

void bind_tables(nb::module_& m, nb::class_<SharedStore>& store) {
  nb::enum_<Format>(m, "Format")
      .value("FP32", Format::kFp32)
      .value("BF16", Format::kBf16)
      .value("FP16", Format::kFp16);
  nb::enum_<Evict>(m, "Evict")
      .value("NEVER", Evict::kNever)
      .value("LRU", Evict::kLru)
      .value("LFU", Evict::kLfu);
  nb::class_<Memory>(m, "Memory")
      .def(nb::init<>())
      .def_static("numa", [](int node) { return Memory{.kind = Memory::Kind::kNuma, .node = node}; })
      .def_static("file", [](const nb::bytes& folder) {
        return Memory{.kind = Memory::Kind::kFile, .folder = folder.c_str()};
      });
  nb::class_<TableConfig>(m, "TableConfig")
      .def("__init__", make_config, "name"_a, "dim"_a, "features"_a, "mean"_a, "init_min"_a, "init_max"_a,
           "hash_size"_a.none(), "max_rows"_a.none(), "format"_a, "admit_after"_a, "evict"_a,
           "ttl_steps"_a.none(), "memory"_a, "reserve"_a, "cacheable"_a, "seed"_a.none());
  m.def("validate", [](const std::vector<TableConfig>& configs) { validate(configs); });

  store
      .def("__init__",
           [](SharedStore* self, const std::vector<TableConfig>& configs, uint64_t seed, size_t cache_bytes) {
             const Working working;
             new (self) SharedStore(configs, seed, cache_bytes);
           })
      .def("copy",
           [](const SharedStore& self) {
             return self.reading([](const Store& s) { return new SharedStore(s); });
           })
      .def("ids", ids)
      .def("stats", stats)
      .def("changed",
           [](const SharedStore& self, size_t t) {
             return self.reading([&](const Store& s) { return s.table(t).version() > 0; });
           })
      .def(
          "count_absent",
          [](const SharedStore& self, size_t t, const Vector<Id>& ids) {
            return self.reading([&](const Store& s) {
              std::vector<Row> rows(ids.size());
              s.table(t).find(span_of(ids), rows.data());
              return std::ranges::count(rows, kNoRow);
            });
          },
          "table"_a, "ids"_a.noconvert())
      .def(
          "read",
          [](const SharedStore& self, size_t t, const Vector<Id>& ids) {
            return self.read(t, ids, self.store.table(t).weights());
          },
          "table"_a, "ids"_a.noconvert())
      .def(
          "write",
          [](SharedStore& self, uint32_t t, const Vector<Id>& ids, const Rows& rows) {
            self.assign({t}, nullptr, {ids}, {rows}, Assignment::Others::kStay);
          },
          "table"_a, "ids"_a.noconvert(), "rows"_a.noconvert())
      .def(
          "erase",
          [](SharedStore& self, size_t t, const Vector<Id>& ids) {
            self.writing([&](Store& s) { s.table(t).erase(span_of(ids)); });
          },
          "table"_a, "ids"_a.noconvert())
      .def(
          "assign",
          [](SharedStore& self, const std::vector<uint32_t>& tables, const std::vector<Vector<Id>>& ids,
             const std::vector<Rows>& rows) {
            self.assign(tables, nullptr, ids, rows, Assignment::Others::kGo);
          },
          "tables"_a, "ids"_a.noconvert(), "rows"_a.noconvert())
      .def("set_frozen", [](SharedStore& self, size_t t, bool frozen) {
        self.writing([&](Store& s) {
          s.table(t).set_frozen(frozen);
          if (frozen) s.drop_gradient(t);
        });
      });
}

}  // namespace hashbag::python
