// The near-memory schedule's work lists, against sets of ids.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "hashbag/hashbag.h"

namespace hashbag {
namespace {

constexpr uint32_t kBags = 500;
constexpr uint32_t kLength = 20;
constexpr uint32_t kIds = kBags * kLength;

/// Two batches of a table of 100,000 ids, so that about a tenth of the second's depend on the first.
class TwoBatches : public testing::Test {
 protected:
  TwoBatches() {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test is repeatable
    for (std::vector<Id>* ids : {&current_ids, &next_ids}) {
      for (Id& id : *ids) id = static_cast<Id>(random() % 100000) << 20;
    }
  }

  Schedule schedule(ScheduleOptions options) const {
    const Output* now = &current;
    const Output* later = &next;
    return {options, {&now, 1}, {&later, 1}};
  }

  /// The current batch's distinct ids whose updates are urgent, and the others.
  std::pair<std::set<Id>, std::set<Id>> updates(ScheduleOptions options) const {
    const std::vector<float> values(kBags);
    TableGradient gradient;
    gradient.add({nullptr, &current, values.data()});
    Schedule lists = schedule(options);
    const PlanRequest request = lists.plan_request(0, gradient, 0);
    const SharedPlan plan = make_plans({&request, 1}).front();
    std::pair<std::set<Id>, std::set<Id>> result;
    for (const Plan::Task& task : plan->tasks) {
      const auto part =
          std::ranges::find_if(plan->parts, [&](const Plan::Part& p) { return p.terms == task.rows.terms; });
      const Id* ids = part->ids + (task.rows.rows - part->rows);
      (task.urgent ? result.first : result.second).insert(ids, ids + task.rows.count);
    }
    return result;
  }

  static Output output(const std::vector<Id>& ids, Row* rows) {
    return {.dim = 1,
            .bag_count = kBags,
            .id_count = kIds,
            .bags = {nullptr, kLength},
            .ids = ids.data(),
            .rows = rows};
  }

  std::vector<Id> current_ids = std::vector<Id>(kIds);
  std::vector<Id> next_ids = std::vector<Id>(kIds);
  std::vector<Row> rows = std::vector<Row>(kIds, kNoRow);
  Output current = output(current_ids, rows.data());
  Output next = output(next_ids, rows.data());
};

TEST_F(TwoBatches, OnlyIdsThatTheUpdateLeavesAloneArePooledEarlyAndNearlyAllOfThem) {
  const std::set<Id> updated(current_ids.begin(), current_ids.end());
  std::vector<uint32_t> memory(size_t{2} * (kBags + 1 + kIds));
  const ReadList early{memory.data(), &memory[kBags + 1]};
  const ReadList late{early.positions + kIds, early.positions + kIds + kBags + 1};
  schedule({}).split_reads(next, early, late);

  size_t needlessly_late = 0;
  for (uint32_t bag = 0; bag < kBags; ++bag) {
    std::set<uint32_t> positions(early.positions + early.offsets[bag],
                                 early.positions + early.offsets[bag + 1]);
    for (const uint32_t i : positions) ASSERT_FALSE(updated.contains(next_ids[i]));
    for (uint32_t k = late.offsets[bag]; k < late.offsets[bag + 1]; ++k) {
      ASSERT_TRUE(positions.insert(late.positions[k]).second);
      needlessly_late += updated.contains(next_ids[late.positions[k]]) ? 0 : 1;
    }
    ASSERT_EQ(positions.size(), kLength);
    ASSERT_EQ(*positions.begin(), bag * kLength);
    ASSERT_EQ(*positions.rbegin(), (bag + 1) * kLength - 1);
  }
  EXPECT_LT(needlessly_late, kIds / 50);

  schedule({.dependency_free_prefetch = false}).split_reads(next, early, late);
  EXPECT_EQ(late.offsets[kBags], kIds);
}

TEST_F(TwoBatches, OnlyUpdatesThatTheNextBatchDoesNotReadAreDeferredAndNearlyAllOfThem) {
  const std::set<Id> read(next_ids.begin(), next_ids.end());
  const std::set<Id> all(current_ids.begin(), current_ids.end());
  const auto [urgent, deferred] = updates({});
  EXPECT_EQ(urgent.size() + deferred.size(), all.size());
  for (const Id id : all) ASSERT_TRUE(urgent.contains(id) || (deferred.contains(id) && !read.contains(id)));
  EXPECT_LT(std::ranges::count_if(urgent, [&](Id id) { return !read.contains(id); }), kIds / 50);

  EXPECT_EQ(updates({.fine_grained_updates = false}).first, all);
}

}  // namespace
}  // namespace hashbag
