// Binds the exchange's stages, which Python joins with collectives.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string_view>

#include "lookups.h"
#include "optimizers.h"

namespace hashbag::python {
namespace {

using namespace nb::literals;
using Tables = std::vector<uint32_t>;

// The engine keeps these beyond a call and drops them without the GIL, so they are not shared with Python
// objects.
struct HeldParcels {
  SharedParcels parcels;
};
struct HeldOrder {
  std::shared_ptr<Order> order;
  SharedParcels replies{};  ///< From `new_replies` for as long as they are needed.
};

std::optional<HeldParcels> held(SharedParcels parcels) {
  return parcels ? std::optional(HeldParcels{std::move(parcels)}) : std::nullopt;
}

/// An owner works under its store's lock, since a background thread may use its idle time.
struct StoreOwner {
  SharedStore& shared;
  Owner owner;

  template <typename Body>
  auto with(const Body& body) {
    return shared.writing([&](Store& /*store*/) { return body(owner); });
  }
};

void bind_placement(nb::module_& m, nb::class_<SharedStore>& store) {
  nb::enum_<Bucketing>(m, "Bucketing")
      .value("HASH", Bucketing::kHash)
      .value("MODULO", Bucketing::kModulo)
      .value("TABLE", Bucketing::kTable);
  nb::enum_<Exchange>(m, "Exchange")
      .value("AUTO", Exchange::kAuto)
      .value("ROWS", Exchange::kRows)
      .value("POOLED", Exchange::kPooled);
  nb::class_<Ranks>(m, "Ranks").def(nb::init<uint32_t, uint32_t, uint32_t>());
  m.def("place", [](std::vector<TableConfig> configs, const std::vector<bool>& remote, Ranks ranks,
                    Bucketing bucketing) {
    place(configs, remote, ranks, bucketing);
    return configs;
  });

  store
      .def("wire_some",
           [](const SharedStore& self, std::vector<std::string> keys, uint32_t first, size_t count) {
             return Wiring(self.store.tables().subspan(first, count), std::move(keys), first);
           })
      .def("owners",
           [](const SharedStore& self, size_t t) {
             const Shards shards = self.store.table(t).config().shards;
             return std::pair(shards.first_rank, shards.first_rank + shards.count);
           })
      .def("check_rows",
           [](const SharedStore& self, size_t t, uint64_t rows) {
             const TableConfig& config = self.store.table(t).config();
             if (config.max_rows && rows > config.row_limit()) config.reject_full();
           })
      .def(
          "check_replacement",
          [](const SharedStore& self, size_t t, const Vector<Id>& ids) {
            TableConfig whole = self.store.table(t).config();
            whole.shards = {whole.rank};
            check_replacement(whole, span_of(ids));
          },
          "table"_a, "ids"_a.noconvert())
      .def(
          "sort_by_owner",
          [](const SharedStore& self, size_t t, const Vector<Id>& ids, uint32_t ranks) {
            Pages positions(ids.size() * sizeof(int64_t));
            auto* data = positions.as<int64_t>();
            const std::vector<size_t> counts = self.reading([&](const Store& s) {
              return sort_by_owner(s.table(t).config(), span_of(ids), ranks, data);
            });
            return std::pair(capsule_of(data, {ids.size()}, owner_of(std::move(positions))), counts);
          },
          "table"_a, "ids"_a.noconvert(), "ranks"_a);
}

void bind_parcels(nb::module_& m) {
  nb::class_<HeldParcels>(m, "Parcels")
      .def(
          "__init__",
          [](HeldParcels* self, std::vector<size_t> sizes, uint32_t rank, const HeldParcels* own) {
            new (self) HeldParcels{std::make_shared<const Parcels>(std::move(sizes), rank,
                                                                   own != nullptr ? own->parcels : nullptr)};
          },
          "sizes"_a, "rank"_a, "own"_a.none())
      .def("sizes",
           [](const HeldParcels& self) {
             std::vector<size_t> sizes(self.parcels->ranks());
             for (uint32_t rank = 0; rank < sizes.size(); ++rank) sizes[rank] = self.parcels->of(rank).size();
             return sizes;
           })
      .def("remote", [](const HeldParcels& self) {
        const std::span<std::byte> bytes = self.parcels->remote();
        return capsule_of(reinterpret_cast<uint8_t*>(bytes.data()), {bytes.size()}, owner_of(self.parcels));
      });
}

void bind_order(nb::module_& m) {
  nb::class_<HeldOrder>(m, "Order")
      .def_prop_ro("ticket", [](const HeldOrder& self) { return self.order->ticket(); })
      .def("new_replies",
           [](HeldOrder& self) { return HeldParcels{self.replies = self.order->new_replies()}; })
      .def("merge",
           [](HeldOrder& self, bool training, bool keep_rows) {
             Scratch<float> values = [&] {
               const Working working;
               return self.order->merge(*self.replies, training);
             }();
             if (!keep_rows) self.replies.reset();
             return outputs_of(*self.order, std::move(values));
           })
      .def(
          "weight_gradients",
          [](const HeldOrder& self, const Gradients& gradients) {
            if (!self.replies) reject("this lookup did not keep its rows");
            const std::vector<Strided> parts = by_output(*self.order, gradients);
            return per_id(*self.order, [&](float* out) {
              const Working working;
              self.order->weight_gradients(*self.replies, parts, out);
            });
          },
          "gradients"_a.noconvert());
  nb::class_<Client::Dispatch>(m, "Dispatch")
      .def_prop_ro("now", [](const Client::Dispatch& self) { return held(self.now); })
      .def_prop_ro("ahead", [](const Client::Dispatch& self) { return held(self.ahead); });
}

/// Returns the message, and a digest of the settings for the ranks to compare.
std::pair<HeldParcels, uint64_t> pack_gradients(Client& self, const Tables& tables,
                                                const std::vector<Hyperparameters>& settings) {
  const Working working;
  const std::string_view bytes(reinterpret_cast<const char*>(settings.data()),
                               settings.size() * sizeof(Hyperparameters));
  return {{self.pack_gradients(tables, settings)}, hash_text(bytes)};
}

void bind_client(nb::module_& m) {
  nb::class_<Client>(m, "Client")
      .def(
          "__init__",
          [](Client* self, const SharedStore& shards, Ranks ranks, Exchange exchange) {
            new (self) Client(shards.store, ranks, exchange);
          },
          nb::keep_alive<1, 2>())
      .def(
          "route",
          [](const Client& self, const Wiring& wiring, const HeldBatch& batch, bool pooled, bool needs_rows) {
            const Working working;
            return HeldOrder{self.route(wiring, batch, pooled, needs_rows)};
          },
          nb::keep_alive<0, 1>())
      .def(
          "dispatch",
          [](Client& self, const HeldOrder& order, const HeldOrder* next) {
            const Working working;
            return self.dispatch(order.order, next != nullptr ? next->order : nullptr);
          },
          "order"_a, "next"_a.none())
      .def("confirm", &Client::confirm)
      .def(
          "backward",
          [](Client& self, const HeldOrder& order, const Gradients& gradients) {
            const std::vector<Strided> parts = by_output(*order.order, gradients);
            const Working working;
            self.backward(order.order, parts);
          },
          "order"_a, "gradients"_a.noconvert())
      .def("has_gradient", [](const Client& self, const Tables& tables) { return self.has_gradient(tables); })
      .def("overflowed", [](const Client& self, const Tables& tables) { return self.overflowed(tables); })
      .def("drop_gradients", [](Client& self, const Tables& tables) { self.drop_gradients(tables); })
      .def("scale_gradients",
           [](Client& self, const Tables& tables, float scale) { self.scale_gradients(tables, scale); })
      .def("pack_step",
           [](Client& self, const Tables& tables, const nb::list& groups, int64_t count,
              double gradient_scale) {
             return pack_gradients(self, tables, read_groups(groups, count, gradient_scale));
           })
      .def("pack_norm",
           [](Client& self, const Tables& tables, const std::vector<double>& scales) {
             std::vector<Hyperparameters> settings;
             settings.reserve(scales.size());
             for (const double scale : scales) settings.push_back({.gradient_scale = scale});
             return pack_gradients(self, tables, settings);
           })
      .def("confirm_gradients",
           [](Client& self, const Tables& tables, bool kept) { self.confirm_gradients(tables, kept); })
      .def("bytes", &Client::bytes);
}

void bind_owner(nb::module_& m) {
  nb::class_<StoreOwner>(m, "Owner")
      .def(
          "__init__",
          [](StoreOwner* self, SharedStore& shards, Ranks ranks,
             std::optional<std::pair<bool, bool>> halves) {
            std::optional<ScheduleOptions> schedule;
            if (halves) schedule = {halves->first, halves->second};
            new (self) StoreOwner{shards, Owner(shards.store, ranks, schedule)};
          },
          "shards"_a, "ranks"_a, "schedule"_a.none(), nb::keep_alive<1, 2>())
      .def("receive",
           [](StoreOwner& self, const HeldParcels& requests, bool training) {
             self.with([&](Owner& owner) { owner.receive(requests.parcels, training); });
           })
      .def(
          "serve",
          [](StoreOwner& self, const std::vector<std::pair<Ticket, bool>>& asked, bool training,
             const HeldParcels* replies) {
            std::vector<Owner::Wish> wishes;
            wishes.reserve(asked.size());
            for (const auto& [ticket, for_backward] : asked) wishes.push_back({ticket, for_backward});
            return HeldParcels{self.with([&](Owner& owner) {
              return owner.serve(wishes, training, replies != nullptr ? replies->parcels : nullptr);
            })};
          },
          "wishes"_a, "training"_a, "replies"_a.none())
      .def("squared_norm",
           [](StoreOwner& self, const HeldParcels& gradients) {
             return self.with([&](Owner& owner) { return owner.squared_norm(gradients.parcels); });
           })
      .def("begin_step",
           [](StoreOwner& self, const HeldParcels& gradients, StoreOptimizer& optimizer) {
             return self.with(
                 [&](Owner& owner) { return owner.begin_step(gradients.parcels, optimizer.optimizer); });
           })
      .def("finish_step",
           [](StoreOwner& self, bool apply) { self.with([&](Owner& owner) { owner.finish_step(apply); }); })
      .def("catch_up",
           [](StoreOwner& self) { return self.with([](Owner& owner) { return owner.catch_up(); }); })
      .def("work", [](StoreOwner& self) { return self.with([](Owner& owner) { return owner.work(); }); })
      .def("settle", [](StoreOwner& self, bool for_writing) {
        self.with([&](Owner& owner) { owner.settle(for_writing); });
      });
}

}  // namespace

void bind_exchange(nb::module_& m, nb::class_<SharedStore>& store) {
  bind_placement(m, store);
  bind_parcels(m);
  bind_order(m);
  bind_client(m);
  bind_owner(m);
}

}  // namespace hashbag::python
