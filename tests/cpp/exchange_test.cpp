// Random training runs on several ranks, against one local store that is given every trainer's batch.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "cluster.h"
#include "variants.h"

namespace hashbag {
namespace {

struct Input {
  std::vector<Id> ids;
  std::vector<int32_t> lengths;
  std::optional<std::vector<float>> weights;

  Batch batch() const {
    Batch result{ids, std::span<const int32_t>(lengths)};
    if (weights) result.weights = *weights;
    return result;
  }
};

/// One lookup on every trainer.
struct Round {
  bool pooled = true;
  std::vector<Input> inputs;
  Cluster::Orders orders;
  std::vector<std::shared_ptr<Lookup>> lookups;
};

class Trial {
 public:
  Trial(const ClusterOptions& options, uint32_t seed)
      : trainers_(options.trainers),
        cluster_(configs(), {true, true, false, true}, {{0, 2}, {1, 3}}, options),
        local_(configs()),
        optimizers_{Optimizer(local_, Algorithm::kAdam, {0, 2}), Optimizer(local_, Algorithm::kAdam, {1, 3})},
        random_(seed) {}

  /// Returns every value that was looked up.
  std::vector<float> run() {
    Round next = new_round();
    Round last;
    for (int turn = 0; turn < 30; ++turn) {
      Round round = std::exchange(next, new_round());
      if (chance(8)) round = new_round();  // the one that was announced is never used
      const bool training = !chance(6);
      lookup(round, chance(5) ? Cluster::Orders() : next.orders, training);
      if (training && !chance(8)) backward(round);
      if (chance(6) && !last.orders.empty()) backward(last);  // again, or only after its step
      if (training) last = std::move(round);
      if (chance(4)) clip();
      if (chance(6)) change_a_row();
      if (chance(12)) toggle_frozen();
      for (size_t optimizer = 0; optimizer < 2; ++optimizer) {
        if (!chance(5)) step(optimizer);
      }
      if (chance(8)) change_a_row();
    }
    compare_rows();
    EXPECT_LT(worst_, 1e-4);
    return seen_;
  }

 private:
  static constexpr Id kUniverse = 90;

  static std::vector<TableConfig> configs() {
    return {{.name = "shared", .dim = 19, .features = {"a", "b"}, .pooling = Pooling::kMean},
            {.name = "hashed", .dim = 16, .features = {"c"}, .hash_size = 37},
            {.name = "narrow", .dim = 1, .features = {"a"}},
            {.name = "even", .dim = 40, .features = {"d"}}};
  }

  bool chance(uint32_t one_in) { return random_() % one_in == 0; }
  Id any_id() { return static_cast<Id>(random_() % kUniverse) - 5; }
  std::vector<float> uniform(size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random_);
    return values;
  }
  void note(double actual, double expected) {
    const double error = std::abs(actual - expected) / (1 + std::abs(expected));
    if (!(error <= worst_)) worst_ = std::isnan(error) ? INFINITY : error;
  }

  Round new_round() {
    Round round;
    round.pooled = !chance(4);
    for (uint32_t t = 0; t < trainers_; ++t) {
      Input& input = round.inputs.emplace_back();
      const size_t samples = random_() % 7;
      for (size_t bag = 0; bag < 4 * samples; ++bag)
        input.lengths.push_back(bag < 3 * samples ? static_cast<int32_t>(random_() % 6) : 3);
      input.ids.resize(std::accumulate(input.lengths.begin(), input.lengths.end(), size_t{0}));
      for (Id& id : input.ids) id = any_id();
      if (chance(2)) input.weights = uniform(input.ids.size());
      round.orders.push_back(cluster_.ranks[t].client.route(wiring_, input.batch(), round.pooled, false));
    }
    return round;
  }

  void lookup(Round& round, const Cluster::Orders& next, bool training) {
    const std::vector<Scratch<float>> values = cluster_.lookup(round.orders, next, training);
    for (uint32_t t = 0; t < trainers_; ++t) {
      const auto& done = round.lookups.emplace_back(
          local_.lookup(wiring_, round.inputs[t].batch(), {round.pooled, training, true}));
      const Scratch<float> expected = done->take_values();
      for (const Output& output : done->outputs()) {
        for (size_t i = 0; i < size_t{output.bag_count} * output.dim; ++i) {
          const size_t at = output.offset + i / output.dim * output.stride + i % output.dim;
          note(seen_.emplace_back(values[t][at]), expected[at]);
        }
      }
    }
  }

  void backward(const Round& round) {
    for (uint32_t t = 0; t < trainers_; ++t) {
      const Lookup& done = *round.lookups[t];
      const std::vector<float> gradient = uniform(done.floats());
      std::vector<float> averaged = gradient;
      for (float& value : averaged) value /= static_cast<float>(trainers_);
      std::vector<Strided> whole;
      std::vector<Strided> shares;
      for (const Output& output : done.outputs()) {
        const bool reached = output.bag_count > 0 && (round.pooled || !chance(3));
        whole.push_back({reached ? &gradient[output.offset] : nullptr, output.stride});
        shares.push_back({reached ? &averaged[output.offset] : nullptr, output.stride});
      }
      cluster_.ranks[t].client.backward(round.orders[t], whole);
      local_.backward(round.lookups[t], shares);
    }
  }

  void clip() {
    const std::vector<uint32_t> all = {0, 1, 2, 3};
    note(cluster_.squared_norm(all), local_.squared_gradient_norm(std::vector(4, 1.0F)));
    local_.scale_gradients(0.75F);
    for (Cluster::Rank& rank : cluster_.ranks) rank.client.scale_gradients(all, 0.75F);
  }

  void step(size_t optimizer) {
    // A large eps, since Adam turns the rounding of a gradient near zero into a whole step.
    const Hyperparameters h{.lr = 0.1, .eps = 0.1, .weight_decay = 0.1, .step = ++steps_};
    cluster_.step(optimizer, h);
    optimizers_.at(optimizer).step(std::vector(2, h));
  }

  void change_a_row() {
    const auto table = static_cast<uint32_t>(random_() % 4);
    const Id id = any_id();
    const bool erases = chance(2);
    const std::vector<float> row = uniform(local_.table(table).dim());
    for (Table* holder : {&local_.table(table), &cluster_.shard_of(table, id, true)})
      erases ? holder->erase({&id, 1}) : holder->write({&id, 1}, row.data());
  }

  void toggle_frozen() {
    const uint32_t table = 3;
    const bool frozen = !local_.table(table).frozen();
    local_.table(table).set_frozen(frozen);
    local_.drop_gradient(table);
    for (uint32_t t = 0; t < trainers_; ++t) {
      cluster_.ranks[t].store.table(table).set_frozen(frozen);
      cluster_.ranks[t].client.drop_gradients({&table, 1});
    }
  }

  void compare_rows() {
    for (uint32_t table = 0; table < 4; ++table) {
      size_t rows = 0;
      for (const Cluster::Rank& rank : cluster_.ranks) rows += rank.store.table(table).size();
      EXPECT_EQ(rows, local_.table(table).size());
      std::vector<float> actual(local_.table(table).dim());
      std::vector<float> expected(actual.size());
      for (Id id = -5; id < kUniverse; ++id) {
        cluster_.shard_of(table, id, false).read({&id, 1}, actual.data());
        local_.table(table).read({&id, 1}, expected.data());
        for (size_t c = 0; c < actual.size(); ++c) note(seen_.emplace_back(actual[c]), expected[c]);
      }
    }
  }

  uint32_t trainers_;
  Cluster cluster_;
  Store local_;
  std::array<Optimizer, 2> optimizers_;
  Wiring wiring_ = local_.wire({"a", "b", "c", "d"});
  std::mt19937 random_;
  int64_t steps_ = 0;
  double worst_ = 0;
  std::vector<float> seen_;
};

TEST(Exchange, EveryShardingLearnsWhatOneStoreLearns) {
  uint32_t seed = 0;
  for (const auto& [trainers, memory] : {std::pair(1U, 1U), {2U, 0U}, {3U, 0U}, {2U, 3U}, {7U, 1U}}) {
    for (const Bucketing bucketing : {Bucketing::kHash, Bucketing::kModulo, Bucketing::kTable}) {
      for (const Exchange exchange : {Exchange::kAuto, Exchange::kRows, Exchange::kPooled}) {
        SCOPED_TRACE(++seed);
        Trial({trainers, memory, bucketing, exchange, {}, seed}, seed).run();
      }
    }
  }
}

TEST(Exchange, NeitherTheScheduleNorTheIdleTimeChangesABit) {
  uint32_t seed = 0;
  for_each_variant([&] {
    for (const Exchange exchange : {Exchange::kAuto, Exchange::kPooled, Exchange::kPooled}) {
      SCOPED_TRACE(++seed);
      ClusterOptions options{.trainers = 1 + seed % 2,
                             .memory = 1 + seed % 3 / 2,
                             .exchange = exchange,
                             .schedule = {false, false}};
      const std::vector<float> plain = Trial(options, seed).run();
      for (const ScheduleOptions schedule : {ScheduleOptions{true, false}, {false, true}, {true, true}}) {
        options.schedule = schedule;
        ++options.idle_seed;
        EXPECT_TRUE(Trial(options, seed).run() == plain);
      }
    }
  });
}

/// The bytes that one lookup of `input`, and its gradient, make travel from the first of two trainers.
uint64_t bytes_of(const Input& input, Exchange exchange) {
  Cluster cluster({{.name = "t", .dim = 8}}, {false}, {{0}},
                  {.bucketing = Bucketing::kModulo, .exchange = exchange});
  Client& client = cluster.ranks[0].client;
  const Wiring wiring = cluster.ranks[0].store.wire({"t"});
  const Cluster::Orders orders = {client.route(wiring, input.batch(), true, false),
                                  cluster.ranks[1].client.route(wiring, Input{}.batch(), true, false)};
  cluster.lookup(orders, {}, true);
  const std::vector<float> gradient(orders[0]->floats(), 1);
  client.backward(orders[0], orders[0]->split({gradient.data(), 8}));
  cluster.step(0, {});
  return client.bytes(0);
}

TEST(Exchange, SendsWhicheverIsFewerBytes) {
  // The odd ids travel. A vector is 32 bytes each way, an id 8, and a partial bag's offset 4.
  const Input repeated{{1, 1, 2, 1, 3, 3, 1, 2}, {2, 2, 2, 2}, {}};
  EXPECT_EQ(bytes_of(repeated, Exchange::kRows), 2 * 72);
  EXPECT_EQ(bytes_of(repeated, Exchange::kPooled), 6 * 8 + 4 * 68);
  EXPECT_EQ(bytes_of(repeated, Exchange::kAuto), 2 * 72);

  Input distinct{std::vector<Id>(400), {200, 0, 200}, {}};
  std::iota(distinct.ids.begin(), distinct.ids.end(), 0);
  EXPECT_EQ(bytes_of(distinct, Exchange::kRows), 200 * 72);
  EXPECT_EQ(bytes_of(distinct, Exchange::kAuto), 200 * 8 + 2 * 68);
}

TEST(Exchange, ShardsOfAHashSizeTableHoldEachKeyOnce) {
  for (const bool mixed : {false, true}) {
    for (const uint32_t count : {1, 2, 3, 8, 50}) {
      std::vector<Id> all;
      for (uint32_t rank = 0; rank < count + 2; ++rank) {
        const Table shard({.name = "t", .dim = 1, .hash_size = 41, .shards = {1, count, mixed}, .rank = rank},
                          0);
        std::vector<Id> keys(shard.size());
        shard.ids(keys.data());
        for (const Id key : keys)
          EXPECT_EQ(1 + (mixed ? shard.config().shards.of_key(key) : key % count), rank);
        all.insert(all.end(), keys.begin(), keys.end());
      }
      std::ranges::sort(all);
      std::vector<Id> expected(41);
      std::iota(expected.begin(), expected.end(), 0);
      EXPECT_EQ(all, expected);
    }
  }
}

}  // namespace
}  // namespace hashbag
