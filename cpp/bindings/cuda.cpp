// Binds the CUDA back end: the moving of tables, and the lookups and steps of those that reside on a GPU.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "hashbag/cuda/device.h"
#include "hashbag/cuda/resident.h"
#include "lookups.h"
#include "optimizers.h"

namespace hashbag::python {
namespace {

using namespace nb::literals;
using cuda::ResidentLookup;
using Tables = std::vector<uint32_t>;

struct HeldDevice {
  std::shared_ptr<Device> device;
};

/// A batch in device memory, which it keeps alive.
struct DeviceBatch : Batch {
  DeviceBatch(DeviceVector<const Id> given_ids, DeviceVector<nb::ro> given_lengths, bool offsets,
              std::optional<DeviceVector<const float>> given_weights, std::optional<int64_t> stated_samples)
      : Batch{.ids = {given_ids.data(), given_ids.size()},
              .lengths = lengths_of(given_lengths),
              .is_offsets = offsets,
              .samples = stated_samples},
        ids_(std::move(given_ids)),
        lengths_(std::move(given_lengths)),
        weights_(std::move(given_weights)) {
    if (weights_) weights = std::span(weights_->data(), weights_->size());
  }

 private:
  DeviceVector<const Id> ids_;
  DeviceVector<nb::ro> lengths_;
  std::optional<DeviceVector<const float>> weights_;
};

struct StoreResident {
  SharedStore& shared;
  cuda::Resident resident;

  /// For calls that leave the host's indexes alone.
  template <typename Body>
  auto with(const Body& body) {
    return shared.with_gradients([&](Store& /*store*/) { return body(resident); });
  }

  template <typename Body>
  auto writing(const Body& body) {
    return shared.writing([&](Store& /*store*/) { return body(resident); });
  }
};

void bind_moves(nb::module_& m, nb::class_<SharedStore>& store) {
  m.def("why_unusable", cuda::why_unusable);
  m.def("set_stream", [](int ordinal, uintptr_t stream) {
    cuda::set_stream(ordinal, reinterpret_cast<void*>(stream));  // NOLINT(performance-no-int-to-ptr)
  });
  nb::class_<HeldDevice>(m, "Device").def("__init__", [](HeldDevice* self, int ordinal) {
    new (self) HeldDevice{cuda::device(ordinal)};
  });
  store
      .def(
          "move",
          [](SharedStore& self, size_t t, const HeldDevice* to) {
            const Memory memory =
                to != nullptr ? Memory{.kind = Memory::Kind::kDevice, .device = to->device} : Memory{};
            self.writing([&](Store& s) { s.move(t, memory); });
          },
          "table"_a, "device"_a.none())
      .def(
          "move_cache",
          [](SharedStore& self, const HeldDevice* to) {
            self.writing([&](Store& s) { s.move_cache(to != nullptr ? to->device : nullptr); });
          },
          "device"_a.none())
      .def("uses_device",
           [](const SharedStore& self, size_t t) { return self.store.table(t).device() != nullptr; })
      .def("can_reside",
           [](const SharedStore& self, size_t t) { return cuda::Resident::serves(self.store.table(t)); });
}

void bind_resident_lookups(nb::module_& m, nb::class_<StoreResident>& resident) {
  nb::class_<DeviceBatch>(m, "DeviceBatch")
      .def(nb::init<DeviceVector<const Id>, DeviceVector<nb::ro>, bool,
                    std::optional<DeviceVector<const float>>, std::optional<int64_t>>(),
           "ids"_a.noconvert(), "lengths"_a.noconvert(), "is_offsets"_a, "weights"_a.noconvert().none(),
           "samples"_a.none());
  nb::class_<ResidentLookup>(m, "ResidentRecord")
      .def_prop_ro("ids", &ResidentLookup::batch_ids)
      .def("matrices", matrices_of<ResidentLookup>);
  resident
      .def(
          "begin",
          [](const StoreResident& self, const Wiring& wiring, const DeviceBatch& batch,
             const std::optional<std::vector<int64_t>>& ids_per_key, bool pooled, bool training,
             bool for_backward) {
            if (!pooled && !ids_per_key) reject("an unpooled lookup needs the number of ids of each key");
            return new ResidentLookup(self.shared.store.tables(), wiring, batch,
                                      {pooled, training, for_backward}, ids_per_key);
          },
          "wiring"_a, "batch"_a, "ids_per_key"_a.none(), "pooled"_a, "training"_a, "for_backward"_a,
          nb::keep_alive<0, 3>())
      .def(
          "run",
          [](StoreResident& self, ResidentLookup& lookup, const DeviceVector<float>& out) {
            float* values = room_for(lookup.floats(), out);
            self.with([&](cuda::Resident& r) { r.run(lookup, values); });
          },
          "record"_a, "out"_a.noconvert())
      .def(
          "backward",
          [](StoreResident& self, const ResidentLookup& lookup, const Gradients& gradients, bool borrow) {
            // Python keeps borrowed gradients alive, since letting go of a tensor takes the GIL.
            static const auto lender = std::make_shared<const char>();
            const std::vector<Strided> parts = by_output(lookup, gradients);
            self.with([&](cuda::Resident& r) { r.backward(lookup, parts, borrow ? lender : nullptr); });
          },
          "record"_a, "gradients"_a.noconvert(), "borrow"_a)
      .def(
          "weight_gradients",
          [](StoreResident& self, const ResidentLookup& lookup, const Gradients& gradients,
             const DeviceVector<float>& out) {
            const std::vector<Strided> parts = by_output(lookup, gradients);
            float* values = room_for(lookup.batch_ids(), out);
            self.with([&](cuda::Resident& r) { r.weight_gradients(lookup, parts, values); });
          },
          "record"_a, "gradients"_a.noconvert(), "out"_a.noconvert());
}

void bind_resident_steps(nb::class_<StoreResident>& resident) {
  using cuda::Resident;
  resident
      .def("has_gradient",
           [](StoreResident& self, const Tables& tables) {
             return self.with([&](Resident& r) {
               return std::ranges::any_of(tables, [&](uint32_t t) { return r.has_gradient(t); });
             });
           })
      .def("drop_gradients",
           [](StoreResident& self, const Tables& tables) {
             self.with([&](Resident& r) {
               for (const uint32_t t : tables) r.drop_gradient(t);
             });
           })
      .def("scale_gradients", [](StoreResident& self,
                                 float scale) { self.with([&](Resident& r) { r.scale_gradients(scale); }); })
      .def("overflowed",
           [](StoreResident& self, const Tables& tables) {
             return self.with([&](Resident& r) { return r.overflowed(tables); });
           })
      .def("squared_gradient_norm",
           [](StoreResident& self, const std::vector<float>& scales) {
             return self.with([&](Resident& r) { return r.squared_gradient_norm(scales); });
           })
      .def(
          "step",
          [](StoreResident& self, StoreOptimizer& part, const nb::list& groups, int64_t count, double scale) {
            const std::vector<Hyperparameters> settings = read_groups(groups, count, scale);
            self.with([&](Resident& r) { r.step(part.optimizer, settings); });
          })
      .def("captured", [](const StoreResident& self) { return self.resident.captured(); })
      .def("last_step",
           [](StoreResident& self, StoreOptimizer& part) {
             return self.with([&](Resident& r) { return r.last_step(part.optimizer); });
           })
      .def("pull", [](StoreResident& self) { self.writing([](Resident& r) { r.pull(); }); })
      .def("push", [](StoreResident& self) { self.writing([](Resident& r) { r.push(); }); })
      .def("index_bytes", [](const StoreResident& self, size_t t) { return self.resident.index_bytes(t); });
}

}  // namespace

void bind_cuda(nb::module_& m, nb::class_<SharedStore>& store) {
  bind_moves(m, store);
  nb::class_<StoreResident> resident(m, "Resident");
  resident.def(
      "__init__",
      [](StoreResident* self, SharedStore& shared, const Tables& tables) {
        shared.writing([&](Store& s) { new (self) StoreResident{shared, cuda::Resident(s, tables)}; });
      },
      nb::keep_alive<1, 2>());
  bind_resident_lookups(m, resident);
  bind_resident_steps(resident);
}

}  // namespace hashbag::python
