// Binds optimizers, and what they do with the kept gradients.
#include "optimizers.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

namespace hashbag::python {
namespace {

using namespace nb::literals;

/// Reads torch's parameter groups here, since a loop in Python would cost more than a small step.
class GroupReader {
 public:
  Hyperparameters operator()(nb::handle group) const {
    if (!nb::isinstance<nb::dict>(group)) throw nb::type_error("a parameter group must be a dict");
    Hyperparameters h;
    const auto field = [&](const nb::str& key) { return nb::handle(PyDict_GetItem(group.ptr(), key.ptr())); };
    const auto read = [](nb::handle value, double& to) {
      if (!value.is_valid()) return;
      to = PyFloat_AsDouble(value.ptr());
      if (to == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
    };
    read(field(lr_), h.lr);
    read(field(eps_), h.eps);
    read(field(weight_decay_), h.weight_decay);
    read(field(initial_accumulator_), h.initial_accumulator);
    if (const nb::handle betas = field(betas_); betas.is_valid()) {
      read(nb::object(betas[0]), h.beta1);
      read(nb::object(betas[1]), h.beta2);
    }
    return h;
  }

 private:
  static nb::str key(const char* name) { return nb::steal<nb::str>(PyUnicode_InternFromString(name)); }

  nb::str lr_ = key("lr");
  nb::str eps_ = key("eps");
  nb::str weight_decay_ = key("weight_decay");
  nb::str initial_accumulator_ = key("initial_accumulator_value");
  nb::str betas_ = key("betas");
};

/// Steps all of `optimizers`, each of another store, or none. Returns whether there was any gradient.
bool step(const std::vector<StoreOptimizer*>& optimizers, const nb::list& groups, int64_t count,
          double gradient_scale) {
  const std::vector<Hyperparameters> settings = read_groups(groups, count, gradient_scale);
  size_t tables = 0;
  std::vector<SharedStore*> stores;
  for (StoreOptimizer* part : optimizers) {
    tables += part->optimizer.tables().size();
    part->shared.check_process();
    stores.push_back(&part->shared);
  }
  if (tables != settings.size())
    reject("there are ", settings.size(), " parameter groups for ", tables, " tables");

  const Working working;
  std::ranges::sort(stores);  // one order for all callers
  const auto lock_all = [&](std::shared_mutex SharedStore::* mutex) {
    std::vector<std::unique_lock<std::shared_mutex>> locks;
    locks.reserve(stores.size());
    for (SharedStore* store : stores) locks.emplace_back(store->*mutex);
    return locks;
  };
  const auto locks = lock_all(&SharedStore::mutex);
  if (std::ranges::none_of(optimizers,
                           [](StoreOptimizer* part) { return part->any(&TableGradient::present); })) {
    return false;
  }

  auto index_locks = lock_all(&SharedStore::index_mutex);
  std::vector<Step> steps;
  steps.reserve(optimizers.size());
  std::span<const Hyperparameters> rest = settings;
  for (StoreOptimizer* part : optimizers) {
    steps.emplace_back(part->optimizer, rest.first(part->optimizer.tables().size()));
    rest = rest.subspan(part->optimizer.tables().size());
  }
  const auto evicts = [](const SharedStore* shared) {
    return std::ranges::any_of(shared->store.tables(), &TableConfig::evicts, &Table::config);
  };
  if (std::ranges::none_of(stores, evicts)) index_locks.clear();
  for (Step& prepared : steps) prepared.apply();
  return true;
}

}  // namespace

std::vector<Hyperparameters> read_groups(const nb::list& groups, int64_t count, double gradient_scale) {
  static const auto* const read = new GroupReader;  // never freed, since its strings need the interpreter
  std::vector<Hyperparameters> settings;
  settings.reserve(groups.size());
  for (const nb::handle group : groups) {
    Hyperparameters& h = settings.emplace_back((*read)(group));
    h.step = count;
    h.gradient_scale = gradient_scale;
  }
  return settings;
}

void bind_optimizers(nb::module_& m, nb::class_<SharedStore>& store) {
  nb::enum_<Algorithm>(m, "Algorithm")
      .value("SGD", Algorithm::kSgd)
      .value("ADAGRAD", Algorithm::kAdagrad)
      .value("ROWWISE_ADAGRAD", Algorithm::kRowwiseAdagrad)
      .value("ADAM", Algorithm::kAdam)
      .value("ROWWISE_ADAM", Algorithm::kRowwiseAdam);

  nb::class_<StoreOptimizer>(m, "Optimizer")
      .def(
          "__init__",
          [](StoreOptimizer* self, SharedStore& shared, Algorithm algorithm,
             const std::vector<uint32_t>& tables) {
            shared.writing(
                [&](Store& s) { new (self) StoreOptimizer{shared, Optimizer(s, algorithm, tables)}; });
          },
          nb::keep_alive<1, 2>())
      .def("overflowed",
           [](const StoreOptimizer& self) {
             return self.shared.reading([&](const Store&) { return self.any(&TableGradient::overflowed); });
           })
      .def("drop_gradients",
           [](StoreOptimizer& self) {
             self.shared.with_gradients([&](Store& s) {
               for (const uint32_t t : self.optimizer.tables()) s.drop_gradient(t);
             });
           })
      .def(
          "read_state",
          [](StoreOptimizer& self, size_t i, const Vector<Id>& ids) {
            return self.shared.read(self.optimizer.tables().at(i), ids, self.optimizer.state(i));
          },
          "position"_a, "ids"_a.noconvert())
      .def(
          "write_state",
          [](StoreOptimizer& self, const std::vector<Vector<Id>>& ids, const std::vector<Rows>& values) {
            self.shared.assign(self.optimizer.tables(), &self.optimizer, ids, values,
                               Assignment::Others::kStay);
          },
          "ids"_a.noconvert(), "values"_a.noconvert());
  m.def("step", step);

  store
      .def("has_gradient",
           [](const SharedStore& self) {
             return self.reading(
                 [](const Store& s) { return std::ranges::any_of(s.gradients(), &TableGradient::present); });
           })
      .def("drop_gradients",
           [](SharedStore& self) {
             self.with_gradients([](Store& s) {
               for (size_t t = 0; t < s.tables().size(); ++t) s.drop_gradient(t);
             });
           })
      .def("squared_gradient_norm",
           [](SharedStore& self, const std::vector<float>& scales) {
             return self.with_gradients([&](Store& s) { return s.squared_gradient_norm(scales); });
           })
      .def("scale_gradients", [](SharedStore& self, float scale) {
        self.with_gradients([&](Store& s) { s.scale_gradients(scale); });
      });
}

}  // namespace hashbag::python
