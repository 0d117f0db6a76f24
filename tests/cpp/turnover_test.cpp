// Admission, eviction and 16-bit rows against plain maps, and a table's way out and back in.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "hashbag/hashbag.h"
#include "variants.h"

namespace hashbag {
namespace {

/// One table under Adagrad, whose gradients are all ones.
struct Trained {
  explicit Trained(TableConfig config, size_t cache_bytes = 0)
      : store({std::move(config)}, 0, cache_bytes), optimizer(store, Algorithm::kAdagrad, {0}) {}

  void step(const std::vector<Id>& ids) {
    const std::vector<int32_t> lengths(ids.size(), 1);
    const auto lookup =
        store.lookup(store.wire({"t"}), {ids, std::span(lengths)}, {.training = true, .for_backward = true});
    const std::vector<float> ones(lookup->floats(), 1);
    store.backward(lookup, lookup->split({ones.data(), lookup->width()}));
    const Hyperparameters settings{.lr = 0.1, .step = static_cast<int64_t>(table().steps()) + 1};
    optimizer.step({&settings, 1});
  }

  Table& table() { return store.table(0); }
  std::vector<Id> ids() {
    std::vector<Id> all(table().size());
    table().ids(all.data());
    return all;
  }
  std::vector<float> rows() {
    std::vector<float> values(table().size() * table().dim());
    table().read(ids(), values.data());
    return values;
  }

  Store store;
  Optimizer optimizer;
};

std::vector<Id> skewed(std::mt19937_64& random, size_t count, double universe) {
  std::vector<Id> ids(count);
  for (Id& id : ids)
    id = static_cast<Id>(std::pow(std::generate_canonical<double, 53>(random), 3) * universe) - 5;
  return ids;
}

/// Moves a table's rows, or its changes, and its counts in small chunks. Returns how many rows that took.
size_t transfer(Trained& from, Trained& to, bool changed_only) {
  constexpr size_t kRoom = 13;
  std::vector<Id> ids(kRoom);
  std::vector<std::byte> weights(kRoom * from.table().weights().row_bytes());
  std::vector<int64_t> uses(2 * kRoom);
  std::vector<float> state(kRoom * from.table().dim());
  const auto columns = [&](Trained& of, size_t count) {
    return Columns{
        std::span(ids).first(count), weights.data(), uses.data(), {{&of.optimizer.state(0), state.data()}}};
  };
  if (changed_only) to.table().erase(from.table().erased());
  size_t moved = 0;
  for (std::optional<size_t> cursor = 0; cursor;) {
    const auto [count, next] =
        Transfer::export_rows(from.table(), *cursor, changed_only, columns(from, kRoom));
    Transfer::import_rows(to.table(), columns(to, count));
    moved += count;
    cursor = next;
  }
  std::vector<Admission::Count> counts(kRoom);
  for (std::optional<size_t> cursor = 0; cursor;) {
    const auto [count, next] = Transfer::export_counts(from.table(), *cursor, counts);
    Transfer::import_counts(to.table(), std::span(counts).first(count));
    cursor = next;
  }
  return moved;
}

TEST(Turnover, EvictsExactlyTheRowsThatASortWould) {
  for (const Evict evict : {Evict::kLru, Evict::kLfu}) {
    constexpr int64_t kRows = 2000, kTtl = 40;
    Trained trained({.name = "t", .dim = 1, .max_rows = kRows, .evict = evict, .ttl_steps = kTtl});
    std::map<Id, std::pair<int64_t, int64_t>> uses;  // count, last step
    std::mt19937_64 random(1);                       // NOLINT(bugprone-random-generator-seed)
    for (int64_t step = 1; step <= 150; ++step) {
      const std::vector<Id> ids = skewed(random, step % 50 == 0 ? 5000 : step < 100 ? 200 : 20, 20000);
      trained.step(ids);
      for (const Id id : ids) uses[id] = {evict == Evict::kLfu ? uses[id].first + 1 : 0, step};
      std::erase_if(uses, [&](const auto& entry) { return step - entry.second.second >= kTtl; });
      std::set<std::pair<std::pair<int64_t, int64_t>, Id>> order;
      for (const auto& [id, use] : uses) order.emplace(use, id);
      for (auto first = order.begin(); std::ssize(uses) > kRows; ++first) uses.erase(first->second);
      ASSERT_TRUE(std::ranges::equal(trained.ids(), uses, {}, {}, [](const auto& entry) {
        return entry.first;
      })) << step;
    }
    EXPECT_GT(trained.table().stats().expired, 0);
    EXPECT_GT(trained.table().stats().evicted, 0);
  }
}

TEST(Admission, ForgetsAnIdOnlyAfterAWholeGenerationWithoutIt) {
  Admission admission;
  const auto count = [&](Id first, size_t ids) {
    Admission::Tally tally(admission);
    uint32_t last = 0;
    for (size_t i = 0; i < ids; ++i) last = tally.add(first + static_cast<Id>(i), 1);
    tally.commit(0);
    return last;
  };
  count(-2, 2);
  count(0, Admission::kLeastGeneration);
  EXPECT_EQ(count(-1, 1), 2);
  count(1 << 30, Admission::kLeastGeneration);
  EXPECT_EQ(admission.size(), Admission::kLeastGeneration + 1);
  EXPECT_EQ(count(-1, 1), 3);
  EXPECT_EQ(count(-2, 1), 1);
}

TEST(Transfer, ACopyTrainsOnWithTheSameBitsInEveryFormatAndWidth) {
  for_each_variant([] {
    for (const Format format : {Format::kFp32, Format::kBf16, Format::kFp16}) {
      for (const int64_t dim : {1, 7, 16, 37}) {
        const TableConfig config{.name = "t",
                                 .dim = dim,
                                 .max_rows = 50,
                                 .format = format,
                                 .admit_after = 2,
                                 .evict = Evict::kLfu,
                                 .ttl_steps = 9};
        Trained original(config);
        Trained copy(config);
        std::mt19937_64 random(2);  // NOLINT(bugprone-random-generator-seed)
        for (int step = 0; step < 12; ++step) original.step(skewed(random, 60, 300));
        copy.step({1, 1, 999, 999, 998});
        copy.table().reset(0, original.table().steps());
        ASSERT_EQ(transfer(original, copy, false), 50);
        for (int step = 0; step < 8; ++step) {
          const std::vector<Id> ids = skewed(random, 60, 300);
          original.step(ids);
          copy.step(ids);
        }
        ASSERT_EQ(copy.ids(), original.ids());
        ASSERT_EQ(copy.rows(), original.rows());
      }
    }
  });
}

TEST(Cache, ATableInAFileBehindATinyCacheHasTheBitsOfOneOnTheHeap) {
  for (const Format format : {Format::kFp32, Format::kBf16}) {
    TableConfig config{.name = "t", .dim = 37, .max_rows = 1500, .format = format, .evict = Evict::kLru};
    Trained plain(config);
    config.memory = {.kind = Memory::Kind::kFile, .folder = testing::TempDir()};
    Trained cached(config, 100'000);
    std::mt19937_64 random(3);  // NOLINT(bugprone-random-generator-seed)
    for (int step = 0; step < 40; ++step) {
      const std::vector<Id> ids = skewed(random, 250, 5000);
      for (Trained* each : {&plain, &cached}) {
        each->step(ids);
        if (step % 7 == 0) each->table().erase(std::span(ids).first(20));
      }
      if (step == 20) cached.store.move(0, {});
      if (step == 25) cached.store.move(0, config.memory);
    }
    EXPECT_GT(cached.table().stats().cache_misses, 500);
    Trained copy(plain.table().config());
    transfer(cached, copy, false);
    EXPECT_EQ(copy.rows(), plain.rows());
  }
}

TEST(Transfer, ChangesAreTheTouchedRowsAndTheSavedIdsThatWent) {
  Trained original({.name = "t", .dim = 2, .max_rows = 4, .evict = Evict::kLru});
  Trained copy(original.table().config());
  original.step({1, 2, 3, 4});
  transfer(original, copy, false);
  EXPECT_THROW(transfer(original, copy, true), std::invalid_argument);
  original.table().mark_saved(7);
  original.step({5});  // evicts 1
  original.table().erase(std::vector<Id>{5, 2});
  original.step({2, 3, 6});
  EXPECT_TRUE(std::ranges::equal(original.table().erased(), std::vector<Id>{1, 2}));
  EXPECT_EQ(transfer(original, copy, true), 3);
  EXPECT_EQ(copy.ids(), original.ids());
  EXPECT_EQ(copy.rows(), original.rows());

  EXPECT_EQ(original.table().saved_as(), 7);
  const Optimizer another(original.store, Algorithm::kAdam, {0});
  EXPECT_EQ(original.table().saved_as(), 0);
}

}  // namespace
}  // namespace hashbag
