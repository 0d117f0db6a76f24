// The index, the sieve and the sort, against the standard library's containers.
#include "hashbag/cpu/index.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <unordered_map>
#include <vector>

#include "hashbag/cpu/sieve.h"
#include "hashbag/cpu/sort.h"
#include "variants.h"

namespace hashbag {
namespace {

using Model = std::unordered_map<Id, Row>;

void expect_same(const Index& index, const Model& model, const std::vector<Id>& asked) {
  std::vector<Row> expected;
  expected.reserve(asked.size());
  for (const Id id : asked) expected.push_back(model.contains(id) ? model.at(id) : kNoRow);
  for_each_variant([&] {
    std::vector<Row> rows(asked.size());
    const bool absent = kernels().find(index.view(), asked.data(), asked.size(), rows.data());
    EXPECT_EQ(rows, expected);
    EXPECT_EQ(absent, std::ranges::count(expected, kNoRow) > 0);
  });
  Model listed;
  index.for_each([&](Id id, Row row) { EXPECT_TRUE(listed.emplace(id, row).second); });
  EXPECT_EQ(listed, model);
}

/// Ids that are consecutive, differ only in their high bits, or are scattered. Each family includes 0.
class IdFamily : public testing::TestWithParam<uint64_t> {
 protected:
  static std::vector<Id> first(size_t count) {
    std::vector<Id> ids(count);
    for (size_t i = 0; i < count; ++i) ids[i] = static_cast<Id>(i * GetParam());
    return ids;
  }
};
INSTANTIATE_TEST_SUITE_P(All, IdFamily, testing::Values(1, uint64_t{1} << 46, ~uint64_t{0}, kGolden));

TEST_P(IdFamily, IndexFindsEveryIdThroughItsGrowth) {
  const std::vector<Id> ids = first(100'000);
  Index index;
  Model model;
  for (size_t i = 0; i < 90'000; ++i) {
    if (i == 0 || i == 3 || i == 5000) expect_same(index, model, first(6000));
    index.add(ids[i], model[ids[i]] = static_cast<Row>(i + 1));
  }
  expect_same(index, model, ids);
  expect_same(Index(index), model, first(90'000));
  EXPECT_LT(index.bytes(), 28 * model.size());
}

TEST_P(IdFamily, IndexFollowsAddsAndErasuresInAnyOrder) {
  for (const size_t universe : {3, 17, 16'500}) {  // the last keeps a segment nearly full
    const std::vector<Id> ids = first(universe);
    std::mt19937_64 random(universe);  // NOLINT(bugprone-random-generator-seed)
    Index index;
    Model model;
    for (Row row = 1; row < 100'000; ++row) {
      const Id id = ids[random() % universe];
      if (const auto held = model.extract(id)) {
        ASSERT_EQ(index.erase(id), held.mapped());
        ASSERT_EQ(index.erase(id), kNoRow);
      } else {
        index.add(id, model[id] = row);
      }
    }
    expect_same(index, model, ids);
  }
}

TEST_P(IdFamily, SieveGroupsEqualIdsInOrderOfOccurrence) {
  Sieve sieve;
  for (const uint32_t count : {0, 1, 2, 7, 1000, 40'000, 64}) {
    for (const size_t universe : {1, 50, 100'000}) {
      std::mt19937_64 random(count);  // NOLINT(bugprone-random-generator-seed)
      const std::vector<Id> family = first(universe);
      std::vector<Id> ids(count);
      std::map<Id, uint32_t> first_of;
      std::map<uint32_t, std::vector<uint32_t>> groups;
      for (uint32_t i = 0; i < count; ++i) {
        ids[i] = family[random() % universe];
        groups[first_of.emplace(ids[i], i).first->second].push_back(i);
      }

      std::vector<uint32_t> starts(count + 1);
      const std::span<uint32_t> firsts = sieve.run(ids.data(), count);
      ASSERT_EQ(firsts.size(), groups.size());
      sieve.group(starts.data());
      uint32_t group = 0;
      uint32_t place = 0;
      for (const auto& [leader, positions] : groups) {
        ASSERT_EQ(firsts[group], leader);
        ASSERT_EQ(starts[group++], place);
        for (const uint32_t i : positions) ASSERT_EQ(sieve.placer()(i), place++);
      }
      EXPECT_EQ(starts[group], count);
    }
  }
}

TEST_P(IdFamily, SortAgreesWithTheStandardSort) {
  for (const size_t count : {0, 1, 30, 5000, 200'000}) {
    std::vector<Id> ids = first(count);
    ids.insert(ids.end(), {INT64_MAX, 5, INT64_MIN, 5});
    std::shuffle(ids.begin(), ids.end(), std::mt19937_64(count));
    std::vector<Id> expected = ids;
    std::ranges::sort(expected);
    sort_ids(ids);
    EXPECT_EQ(ids, expected);
  }
}

}  // namespace
}  // namespace hashbag
