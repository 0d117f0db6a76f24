// Several ranks in one process, with copies in place of collectives.
#pragma once

#include <deque>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "hashbag/hashbag.h"

namespace hashbag {

struct ClusterOptions {
  uint32_t trainers = 2;
  uint32_t memory = 0;
  Bucketing bucketing = Bucketing::kHash;
  Exchange exchange = Exchange::kAuto;
  ScheduleOptions schedule{};
  /// Decides how much idle time each rank gets between operations; 0 gives none.
  uint32_t idle_seed = 0;
};

class Cluster {
 public:
  using Orders = std::vector<std::shared_ptr<Order>>;

  struct Rank {
    Rank(std::vector<TableConfig> configs, Ranks ranks, const ClusterOptions& options,
         const std::vector<std::vector<uint32_t>>& trained)
        : store(std::move(configs)),
          client(store, ranks, options.exchange),
          owner(store, ranks, ranks.self < ranks.trainers ? std::nullopt : std::optional(options.schedule)) {
      for (const auto& tables : trained) optimizers.emplace_back(store, Algorithm::kAdam, tables);
    }

    Store store;
    Client client;
    Owner owner;
    std::deque<Optimizer> optimizers;
  };

  /// `trained` lists each optimizer's tables.
  Cluster(const std::vector<TableConfig>& configs, const std::vector<bool>& remote,
          const std::vector<std::vector<uint32_t>>& trained, const ClusterOptions& options)
      : options_(options), idle_(options.idle_seed) {
    for (uint32_t rank = 0; rank < options.trainers + options.memory; ++rank) {
      std::vector<TableConfig> own = configs;
      const Ranks all{options.trainers, options.memory, rank};
      place(own, remote, all, options.bucketing);
      ranks.emplace_back(std::move(own), all, options, trained);
    }
  }

  /// Returns each trainer's values. `next` may be empty.
  std::vector<Scratch<float>> lookup(const Orders& orders, const Orders& next, bool training) {
    std::vector<SharedParcels> now;
    std::vector<SharedParcels> ahead;
    std::vector<Owner::Wish> wishes;
    std::vector<SharedParcels> replies(ranks.size());
    for (size_t t = 0; t < orders.size(); ++t) {
      const Client::Dispatch dispatch = ranks[t].client.dispatch(orders[t], next.empty() ? nullptr : next[t]);
      ranks[t].client.confirm(dispatch);
      now.push_back(dispatch.now);
      ahead.push_back(dispatch.ahead);
      wishes.push_back({orders[t]->ticket(), training});
      replies[t] = orders[t]->new_replies();
    }
    for (uint32_t r = 0; r < ranks.size(); ++r) {
      ranks[r].owner.receive(arrivals(now, r), training);
      const SharedParcels vectors = ranks[r].owner.serve(wishes, training, replies[r]);
      for (uint32_t t = 0; t < orders.size(); ++t) {
        if (t == r) continue;
        if (vectors->of(t).size() != replies[t]->of(r).size())
          reject("a reply has another size than expected");
        std::ranges::copy(vectors->of(t), replies[t]->of(r).begin());
      }
      ranks[r].owner.receive(arrivals(ahead, r), training);
    }
    std::vector<Scratch<float>> values;
    values.reserve(orders.size());
    for (size_t t = 0; t < orders.size(); ++t) values.push_back(orders[t]->merge(*replies[t], training));
    idle();
    return values;
  }

  void step(size_t optimizer, const Hyperparameters& h) {
    const std::vector<uint32_t>& tables = ranks[0].optimizers[optimizer].tables();
    const std::vector<SharedParcels> sent = gradients(tables, h, false);
    for (uint32_t r = 0; r < ranks.size(); ++r) {
      ranks[r].owner.begin_step(arrivals(sent, r), ranks[r].optimizers[optimizer]);
      ranks[r].owner.finish_step(true);
      ranks[r].client.drop_gradients(tables);
    }
    idle();
  }

  double squared_norm(const std::vector<uint32_t>& tables) {
    const std::vector<SharedParcels> sent = gradients(tables, {}, true);
    double squares = 0;
    for (uint32_t r = 0; r < ranks.size(); ++r) squares += ranks[r].owner.squared_norm(arrivals(sent, r));
    idle();
    return squares;
  }

  /// The table that owns an id, ready to be read or changed.
  Table& shard_of(uint32_t table, Id id, bool for_writing) {
    int64_t position = 0;
    const std::vector<size_t> counts = sort_by_owner(ranks[0].store.table(table).config(), {&id, 1},
                                                     static_cast<uint32_t>(ranks.size()), &position);
    Rank& rank = ranks[static_cast<size_t>(std::ranges::max_element(counts) - counts.begin())];
    rank.owner.settle(for_writing);
    return rank.store.table(table);
  }

  std::deque<Rank> ranks;

 private:
  std::vector<SharedParcels> gradients(const std::vector<uint32_t>& tables, const Hyperparameters& h,
                                       bool kept) {
    std::vector<SharedParcels> sent;
    for (uint32_t t = 0; t < options_.trainers; ++t) {
      sent.push_back(ranks[t].client.pack_gradients(tables, std::vector(tables.size(), h)));
      ranks[t].client.confirm_gradients(tables, kept);
    }
    return sent;
  }

  SharedParcels arrivals(const std::vector<SharedParcels>& sent, uint32_t rank) const {
    std::vector<size_t> sizes(ranks.size());
    for (size_t t = 0; t < sent.size(); ++t) sizes[t] = sent[t] ? sent[t]->of(rank).size() : 0;
    auto received = std::make_shared<const Parcels>(sizes, rank, rank < sent.size() ? sent[rank] : nullptr);
    for (uint32_t t = 0; t < sent.size(); ++t) {
      if (t != rank && sent[t]) std::ranges::copy(sent[t]->of(rank), received->of(t).begin());
    }
    return received;
  }

  void idle() {
    for (Rank& rank : ranks) {
      for (auto slices = options_.idle_seed == 0 ? 0 : idle_() % 5 * (idle_() % 5); slices > 0; --slices)
        rank.owner.work();
    }
  }

  ClusterOptions options_;
  std::mt19937 idle_;
};

}  // namespace hashbag
