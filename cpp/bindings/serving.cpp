// Binds the serving file's writer and reader.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cerrno>
#include <cstring>

#include "hashbag/serving/encode.h"
#include "lookups.h"

namespace hashbag::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;

void translate(const std::exception_ptr& thrown, void* file_error) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ServingFileError& error) {
    // The message may quote a name that is no text.
    const nb::object message = nb::steal(
        PyUnicode_DecodeUTF8(error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
    PyErr_SetObject(static_cast<PyObject*>(file_error), message.ptr());
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  }
}

/// Raises UnicodeDecodeError for bytes that are no text.
nb::object text(const std::string& name) { return nb::bytes(name.data(), name.size()).attr("decode")(); }

nb::list texts(std::span<const std::string> names) {
  nb::list list;
  for (const std::string& name : names) list.append(text(name));
  return list;
}

nb::dict describe(const FrozenCollection& self) {
  const CollectionConfig& config = self.config();
  nb::list tables;
  for (size_t t = 0; t < config.tables.size(); ++t) {
    const TableConfig& table = config.tables[t];
    const FrozenRows& rows = self.table(t);
    nb::dict entry;
    entry["name"] = text(table.name);
    entry["dim"] = table.dim;
    entry["features"] = texts(table.features);
    entry["mean"] = table.pooling == Pooling::kMean;
    entry["hash_size"] = table.hash_size;
    entry["dtype"] = serving::name_of(rows.encoding);
    entry["rows"] = rows.rows;
    entry["bytes"] = serving::section_bytes(rows);
    tables.append(entry);
  }
  nb::dict description;
  description["modules"] = texts(config.modules);
  description["tables"] = tables;
  description["pooled"] = config.pooled;
  description["weighted"] = config.weighted;
  description["need_indices"] = config.need_indices;
  return description;
}

template <typename Body>
auto working(const Body& body) {
  const Working adopted;
  return body();
}

Capsule capsule_of_ids(std::vector<Id> ids) {
  ids.reserve(1);  // an array needs an address
  Id* data = ids.data();
  const size_t count = ids.size();
  return capsule_of(data, {count}, owner_of(std::move(ids)));
}

void bind_reader(nb::module_& m) {
  nb::class_<FrozenCollection>(m, "FrozenCollection")
      .def("describe", describe)
      .def("wire", &FrozenCollection::wire)
      .def("lookup",
           [](const FrozenCollection& self, const Wiring& wiring, const HeldBatch& batch, bool pooled) {
             FrozenLookup done = working([&] { return self.lookup(wiring, batch, pooled); });
             return outputs_of(done.layout, std::move(done.values));
           })
      .def("ids", [](const FrozenCollection& self,
                     size_t t) { return capsule_of_ids(working([&] { return self.ids(t); })); })
      .def(
          "read",
          [](const FrozenCollection& self, size_t t, const Vector<Id>& ids) {
            const size_t dim = self.table(t).dim;
            Scratch<float> rows(ids.size() * dim);
            float* data = rows.data();
            working([&] { self.read(t, span_of(ids), data); });
            return capsule_of(data, {ids.size(), dim}, owner_of(std::move(rows)));
          },
          "table"_a, "ids"_a.noconvert());
  m.def("open_serving_file", [](const Path& path, bool verify, bool copy) {
    const ServingFile file = working([&] { return ServingFile(path, {verify, copy}); });
    return std::vector(file.collections().begin(), file.collections().end());
  });
}

void bind_writer(nb::module_& m) {
  nb::class_<CollectionConfig>(m, "CollectionConfig")
      .def(nb::init<std::vector<std::string>, std::vector<TableConfig>, bool, bool, bool>());
  nb::class_<ServingWriter>(m, "ServingWriter")
      .def("__init__",
           [](ServingWriter* self, const Path& path, std::vector<CollectionConfig> collections,
              std::string_view dtype) {
             new (self) ServingWriter(path, std::move(collections), serving::encoding_named(dtype));
           })
      .def(
          "begin_table",
          [](ServingWriter& self, const Vector<Id>& ids) {
            const std::span<const Id> order = working([&] { return self.begin_table(span_of(ids)); });
            return capsule_of_ids({order.begin(), order.end()});
          },
          "ids"_a.noconvert())
      .def(
          "write",
          [](ServingWriter& self, const Rows& rows) {
            working([&] { self.write({rows.data(), rows.size()}); });
          },
          "rows"_a.noconvert())
      .def("finish", [](ServingWriter& self) { working([&] { self.finish(); }); });
}

}  // namespace

void bind_serving(nb::module_& m) {
  const nb::exception<ServingFileError> file_error(m, "ServingFileError", PyExc_ValueError);
  nb::register_exception_translator(translate, file_error.ptr());
  bind_reader(m);
  bind_writer(m);
}

}  // namespace hashbag::python
