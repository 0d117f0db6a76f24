// A store's rows through errors, erasures and copies, and the memory beneath them.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <numeric>

#include "hashbag/hashbag.h"
#include "variants.h"

namespace hashbag {
namespace {

using Floats = std::vector<float>;
using Ids = std::vector<Id>;

/// Tables "a" and "b" of one column, whose rows start at 0. "b" holds three rows at most.
class SmallStore : public testing::Test {
 protected:
  /// Looks up one bag in each table, and gives both the gradient 1.
  void backward(Ids a, const Ids& b) {
    const std::vector<int64_t> lengths = {std::ssize(a), std::ssize(b)};
    a.insert(a.end(), b.begin(), b.end());
    const auto lookup = store.lookup(store.wire({"a", "b"}), {a, std::span(lengths)},
                                     {.training = true, .for_backward = true});
    const Floats gradient = {1, 1};
    store.backward(lookup, lookup->split({gradient.data(), 2}));
  }

  void step() { optimizer.step(std::vector<Hyperparameters>(2, {.lr = 1})); }

  static Floats read(const Table& table, const Ids& ids) {
    Floats rows(ids.size());
    table.read(ids, rows.data());
    return rows;
  }

  Store store{{{.name = "a", .dim = 1, .init_min = 0, .init_max = 0},
               {.name = "b", .dim = 1, .init_min = 0, .init_max = 0, .max_rows = 3}}};
  Optimizer optimizer{store, Algorithm::kSgd, {0, 1}};
};

TEST_F(SmallStore, AFullTableUndoesTheWholeStepAndKeepsTheGradient) {
  backward({1}, {1, 2});
  step();
  backward({1, 7, 7, 8}, {3, 4});
  EXPECT_THROW(step(), TableFullError);
  EXPECT_EQ(store.table(0).size(), 1);
  EXPECT_EQ(read(store.table(0), {1, 7}), (Floats{-1, 0}));
  EXPECT_EQ(read(store.table(1), {1, 2, 3, 4}), (Floats{-1, -1, 0, 0}));

  store.table(1).erase(Ids{1});
  step();
  EXPECT_EQ(read(store.table(0), {1, 7, 8}), (Floats{-2, -2, -1}));
  EXPECT_EQ(read(store.table(1), {1, 2, 3, 4}), (Floats{0, -1, -1, -1}));
}

TEST_F(SmallStore, ARowThatChangedHandsAfterALookupIsNotUpdated) {
  store.table(0).write(Ids{1}, Floats{10}.data());
  backward({1}, {});
  store.squared_gradient_norm(Floats{1, 1});  // leaves a plan with the old row in it
  store.table(0).erase(Ids{1});
  store.table(0).write(Ids{2}, Floats{20}.data());
  step();
  EXPECT_EQ(read(store.table(0), {1, 2}), (Floats{-1, 20}));
}

TEST_F(SmallStore, AReplacementChangesNothingUntilItIsApplied) {
  Table& table = store.table(1);
  table.write(Ids{1, 2, 3}, Floats{1, 2, 3}.data());
  const Ids others = {3, 4, 5};
  {
    const Assignment abandoned(table, others, table.weights(), Assignment::Others::kGo);
  }
  EXPECT_EQ(read(table, {1, 2, 3, 4, 5}), (Floats{1, 2, 3, 0, 0}));
  Assignment(table, others, table.weights(), Assignment::Others::kGo).apply(Floats{6, 7, 8}.data());
  EXPECT_EQ(read(table, {1, 2, 3, 4, 5}), (Floats{0, 0, 6, 7, 8}));
  EXPECT_EQ(table.size(), 3);
}

TEST_F(SmallStore, ACopyHasTheRowsButNeitherGradientsNorOptimizers) {
  backward({1}, {});
  step();
  backward({1}, {});
  const Store copy(store);
  step();
  EXPECT_EQ(read(copy.table(0), {1}), Floats{-1});
  EXPECT_FALSE(copy.gradients()[0].present);
  EXPECT_FALSE(copy.table(0).has_optimizer());
}

TEST_F(SmallStore, TheLastDuplicateWinsInALargeWrite) {
  Ids ids(50'000);
  Floats values(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<Id>(i % 10'000);
  std::iota(values.begin(), values.end(), 0.0F);
  store.table(0).write(ids, values.data());
  ids.resize(10'000);
  EXPECT_EQ(read(store.table(0), ids), Floats(values.end() - 10'000, values.end()));
}

TEST_F(SmallStore, UnsoundBagsAreRefusedBeforeAnyIdIsRead) {
  const Ids ids = {1, 2, 3};
  const auto look = [&](const std::vector<int64_t>& given, bool is_offsets) {
    store.lookup(store.wire({"a", "b"}), {ids, std::span(given), is_offsets}, {});
  };
  using Given = std::vector<int64_t>;
  for (const Given& lengths : {Given{4, -1}, Given{3}, Given{2, 2}, Given{},
                               Given{INT64_MIN, 3, INT64_MIN, 0}, Given{(int64_t{1} << 32) + 1, 2}}) {
    EXPECT_THROW(look(lengths, false), std::invalid_argument);
  }
  for (const Given& offsets :
       {Given{0, 4, 3}, Given{1, 2, 4}, Given{0, 3}, Given{0, INT64_MIN, 3}, Given{}}) {
    EXPECT_THROW(look(offsets, true), std::invalid_argument);
  }
}

struct ScalarMath {
  using Floats = float;
  using Words = uint32_t;
  static float to_floats(uint32_t word) { return static_cast<float>(word); }
};

TEST(InitialValues, EveryVariantGivesTheBitsOfTheScalarRule) {
  constexpr uint32_t kDim = 37;
  const InitialValues initial{hash_text("t", 5), -0.25F, 0.75F};
  Floats expected;
  for (uint32_t c = 0; c < kDim; ++c) expected.push_back(initial.at<ScalarMath>(initial.row_key(2), c));
  for_each_variant([&] {
    const Table table({.name = "t", .dim = kDim, .init_min = -0.25F, .init_max = 0.75F, .hash_size = 3}, 5);
    Floats row(kDim);
    table.read(Ids{-1}, row.data());
    EXPECT_EQ(row, expected);
  });
}

TEST(Pages, KeepTheirContentsAndAddZerosAsTheyGrow) {
  Pages pages;
  size_t filled = 0;
  for (size_t count = 1; count < 4'000'000; count *= 3) {
    pages.reserve(count * sizeof(size_t));
    auto* values = pages.as<size_t>();
    for (size_t i = 0; i < count; ++i) ASSERT_EQ(std::exchange(values[i], i + 1), i < filled ? i + 1 : 0);
    filled = count;
  }
  EXPECT_THROW(pages.reserve(size_t{1} << 60), std::bad_alloc);
  EXPECT_THROW(pages.reserve(SIZE_MAX), std::bad_alloc);
  EXPECT_EQ(pages.as<size_t>()[filled - 1], filled);
}

TEST(ParallelFor, RunsEachTaskOnceAndPassesOnAnException) {
  set_num_threads(5);
  std::vector<std::atomic<int>> runs(1003);
  parallel_for(runs.size(), SIZE_MAX, [&](size_t task, int worker) { runs[task] += worker < 5 ? 1 : 100; });
  EXPECT_TRUE(std::ranges::all_of(runs, [](const auto& count) { return count == 1; }));
  const auto fail = [](size_t task, int) {
    if (task == 77) throw std::length_error("task 77");
  };
  EXPECT_THROW(parallel_for(100, SIZE_MAX, fail), std::length_error);
  set_num_threads(0);
}

}  // namespace
}  // namespace hashbag
