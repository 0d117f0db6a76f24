#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <fstream>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "hashbag/hashbag.h"
#include "variants.h"

namespace hashbag {
namespace {

using Bytes = std::vector<std::byte>;
constexpr std::array kEncodings = {Encoding::kFp32, Encoding::kFp16, Encoding::kInt8, Encoding::kInt4};

/// From -1 to 1.
float value_of(Id id, size_t column) {
  return static_cast<float>(mix64(static_cast<uint64_t>(id) + 77 * column) % 2001) / 1000 - 1;
}

/// Half a step between the levels.
float error_of(Encoding encoding) {
  return std::array{0.0F, 0x1p-12F, 1 / 255.0F, 1 / 15.0F}[static_cast<size_t>(encoding)] + 1e-6F;
}

std::vector<Id> some_ids(size_t count) {
  std::vector<Id> ids = {0, -1, INT64_MIN, INT64_MAX};
  ids.resize(std::min(count, ids.size()));
  while (ids.size() < count) ids.push_back(static_cast<Id>(ids.size()) << 20);
  return ids;
}

class Serving : public testing::Test {
 protected:
  ~Serving() override {
    std::error_code ignored;
    std::filesystem::remove(path, ignored);
  }

  void write(const std::vector<CollectionConfig>& collections, Encoding encoding,
             const std::vector<Id>& ids) {
    std::filesystem::remove(path);
    ServingWriter writer(path, collections, encoding);
    for (const CollectionConfig& collection : collections) {
      for (const TableConfig& table : collection.tables) {
        std::vector<float> rows;
        for (const Id id : writer.begin_table(ids)) {
          for (int64_t c = 0; c < table.dim; ++c) rows.push_back(value_of(id, c));
          if (id % 7 == 0) writer.write(std::exchange(rows, {}));
        }
        writer.write(rows);
      }
    }
    writer.finish();
  }

  /// A file with one of everything.
  Bytes sample(Encoding encoding) {
    write({{.modules = {"bags", "alias"},
            .tables = {{.name = "a", .dim = 5, .features = {"x", "y"}, .pooling = Pooling::kMean},
                       {.name = "b", .dim = 16, .hash_size = 3}},
            .weighted = true},
           {.modules = {"sequences"}, .tables = {{.name = "c", .dim = 1}}, .pooled = false}},
          encoding, some_ids(9));
    Bytes bytes(std::filesystem::file_size(path));
    std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
    return bytes;
  }

  void put(const Bytes& bytes) const {
    std::filesystem::remove(path);
    std::ofstream(path, std::ios::binary)
        .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  }

  const std::filesystem::path path = testing::TempDir() + "hashbag-serving-" + std::to_string(getpid());
};

TEST(Pilots, GiveEveryIdASlotOfItsOwnWithFewToSpare) {
  std::vector<size_t> counts(300);
  std::iota(counts.begin(), counts.end(), 0);
  counts.insert(counts.end(), {5000, 65535, 200000});
  for (const size_t count : counts) {
    std::vector<Id> ids = some_ids(count);
    serving::Pilots found = serving::find_pilots(ids);
    uint64_t next = 0;
    for (const Id id : found.ids) {
      const uint64_t slot = FrozenRows{found.hash, found.pilots.data()}.slot_of(id);
      ASSERT_GE(slot, next) << count;
      next = slot + 1;
    }
    EXPECT_LE(next, found.hash.all_slots());
    EXPECT_LE(found.hash.all_slots(), count + count / 25 + 16);
    std::ranges::sort(ids);
    std::ranges::sort(found.ids);
    EXPECT_EQ(found.ids, ids);
  }
}

TEST(Pilots, NeedNoSecondAttemptForIdsOfAnyStride) {
  const uint64_t first = serving::find_pilots({}).hash.seed;
  for (int shift = 0; shift <= 51; shift += 3) {
    std::vector<Id> ids(8000);
    for (uint64_t n = 0; n < ids.size(); ++n) ids[n] = static_cast<Id>(n << shift);
    EXPECT_EQ(serving::find_pilots(ids).hash.seed, first) << shift;
  }
}

TEST(Pilots, CopeWithIdsChosenToShareABucket) {
  const PerfectHash first = serving::find_pilots({}).hash;
  std::vector<Id> ids;
  for (Id id = 0; ids.size() < 500; ++id) {
    if (first.of(id) >> 54 == 0) ids.push_back(id);
  }
  EXPECT_NE(serving::find_pilots(ids).hash.seed, first.seed);
}

TEST_F(Serving, PoolsAsADirectSumDoesInEveryEncodingWidthAndVariant) {
  const std::vector<Id> stored = some_ids(40);
  std::vector<Id> ids;
  std::vector<float> weights;
  const std::vector<int32_t> lengths = {0, 1, 150, 0, 7, 1};
  for (size_t i = 0; i < 159; ++i) {
    ids.push_back(i % 5 == 4 ? static_cast<Id>(i) : stored[i * 7 % stored.size()]);
    weights.push_back(value_of(static_cast<Id>(i), 0));
  }
  for (const Encoding encoding : kEncodings) {
    for (const int64_t dim : {1, 2, 3, 4, 7, 8, 9, 16, 17, 31, 32, 33, 64, 100, 128, 256, 257, 8191, 8192}) {
      SCOPED_TRACE(dim);
      write({{.tables = {{.name = "a", .dim = dim, .pooling = Pooling::kMean}}, .weighted = true}}, encoding,
            stored);
      std::vector<double> expected(lengths.size() * dim);
      for (size_t bag = 0, i = 0; bag < lengths.size(); ++bag) {
        for (const size_t end = i + lengths[bag]; i < end; ++i) {
          for (int64_t c = 0; i % 5 != 4 && c < dim; ++c) {
            expected[bag * dim + c] += double{value_of(ids[i], c)} * weights[i] / lengths[bag];
          }
        }
      }
      // A copy, since the sanitizer does not watch mapped files.
      const FrozenCollection tables = ServingFile(path, {.copy = true}).collection();
      for_each_variant([&] {
        const FrozenLookup done =
            tables.lookup(tables.wire({"a"}), {ids, std::span(lengths), false, weights});
        for (size_t v = 0; v < expected.size(); ++v)
          ASSERT_NEAR(done.values[v], expected[v], error_of(encoding));
      });
    }
  }
}

TEST_F(Serving, ThreadsShareACollectionThatOutlivesItsFile) {
  const std::vector<Id> ids = some_ids(3000);
  write({{.tables = {{.name = "a", .dim = 3}}}}, Encoding::kFp32, ids);
  const FrozenCollection tables = ServingFile(path).collection();
  std::filesystem::remove(path);
  const Wiring wiring = tables.wire({"a"});
  const std::vector<int64_t> lengths = {std::ssize(ids)};
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int round = 0; round < 10; ++round) {
        const FrozenLookup done = tables.lookup(wiring, {ids, std::span(lengths)}, false);
        for (size_t v = 0; v < 3 * ids.size(); ++v) ASSERT_EQ(done.values[v], value_of(ids[v / 3], v % 3));
      }
    });
  }
}

TEST_F(Serving, TheWriterRefusesMisuseAndLeavesNothingThatOpens) {
  const std::vector<CollectionConfig> one = {{.tables = {{.name = "a", .dim = 2}}}};
  ServingWriter writer(path, one, Encoding::kInt8);
  EXPECT_THROW(ServingWriter(path, one, Encoding::kInt8), std::filesystem::filesystem_error);
  EXPECT_THROW(writer.write(std::vector{1.0F, 2.0F}), std::invalid_argument);
  EXPECT_THROW(writer.finish(), std::invalid_argument);
  EXPECT_THROW(writer.begin_table(std::vector<Id>{4, 5, 4}), std::invalid_argument);
  writer.begin_table(std::vector<Id>{4});
  EXPECT_THROW(writer.write(std::vector{1.0F, 2.0F, 3.0F}), std::invalid_argument);
  EXPECT_THROW(writer.write(std::vector{1.0F, 2.0F, 3.0F, 4.0F}), std::invalid_argument);
  EXPECT_THROW(writer.finish(), std::invalid_argument);
  EXPECT_THROW(ServingFile{path}, ServingFileError);
}

TEST_F(Serving, ABitFlippedInAnyByteAndEveryShorterLengthAreRefused) {
  const Bytes sound = sample(Encoding::kInt4);
  for (size_t at = 0; at < sound.size(); ++at) {
    Bytes bytes = sound;
    bytes[at] ^= std::byte{1} << (at * 5 % 8);
    put(bytes);
    ASSERT_THROW(ServingFile{path}, ServingFileError) << at;
    std::filesystem::resize_file(path, at);
    ASSERT_THROW(ServingFile(path, {.verify = false}), ServingFileError) << at;
  }
}

/// Changes a field, mostly in the header or the directory, or else cuts or inserts whole lines.
void mutate(Bytes& bytes, size_t directory, std::mt19937_64& random) {
  const size_t width = size_t{1} << random() % 4;
  const size_t tail = bytes.size() - std::min(directory, bytes.size() - 64);
  const uint64_t zone = random() % 8;
  const size_t anywhere = zone == 0  ? 8 + random() % 32
                          : zone < 6 ? bytes.size() - 1 - random() % tail
                                     : random() % bytes.size();
  const size_t at = anywhere / width * width;
  if (random() % 16 == 0 && at >= 128) {
    const auto line = bytes.begin() + static_cast<ptrdiff_t>(at / 64 * 64);
    random() % 2 == 0 ? bytes.insert(line, 64, std::byte{'a'}) : bytes.erase(line, line + 64);
    return;
  }
  uint64_t old = 0;
  std::memcpy(&old, &bytes[at], width);
  const uint64_t bit = uint64_t{1} << random() % (8 * width);
  const std::array<uint64_t, 10> choices = {0,   ~uint64_t{0}, old + 1,   old - 1,      old + 64,
                                            bit, bit - 1,      old ^ bit, random() % 9, random()};
  std::memcpy(&bytes[at], &choices[random() % choices.size()], width);
}

/// As a hostile writer would, so that the checks behind the checksums are reached.
void repair(Bytes& bytes) {
  serving::Header header;
  std::memcpy(&header, bytes.data(), sizeof header);
  header.file_bytes = bytes.size();
  if (header.directory <= bytes.size()) {
    header.directory_checksum =
        serving::checksum(std::span(bytes).subspan(header.directory), header.directory);
  }
  header.checksum = serving::checksum(header);
  std::memcpy(bytes.data(), &header, sizeof header);
}

void use(const FrozenCollection& tables, std::mt19937_64& random) {
  std::set<std::string> features;
  for (size_t t = 0; t < tables.config().tables.size(); ++t) {
    features.insert(tables.config().tables[t].features.begin(), tables.config().tables[t].features.end());
    EXPECT_LE(tables.ids(t).size(), tables.table(t).slots());
  }
  const std::vector<int32_t> lengths(features.size(), 40);
  const std::vector<Id> stored = some_ids(9);
  std::vector<Id> ids(40 * features.size());
  for (Id& id : ids) id = random() % 2 == 0 ? stored[random() % 9] : static_cast<Id>(random());
  const std::vector<float> weights(ids.size(), 2);
  tables.lookup(tables.wire({features.begin(), features.end()}), {ids, std::span(lengths), false, weights},
                random() % 2 == 0);
}

TEST_F(Serving, AHostileFileIsRefusedByNameOrServedWithinItsBounds) {
  const char* asked = std::getenv("HASHBAG_FUZZ_ROUNDS");
  const uint64_t rounds = asked != nullptr ? std::stoull(asked) : 2000;
  std::mt19937_64 random(5);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  std::set<std::string> refusals;
  uint64_t served = 0;
  for (const Encoding encoding : kEncodings) {
    const Bytes sound = sample(encoding);
    serving::Header header;
    std::memcpy(&header, sound.data(), sizeof header);
    for (uint64_t round = 0; round < rounds; ++round) {
      Bytes bytes = sound;
      for (uint64_t n = 1 + random() % 3; n > 0; --n) mutate(bytes, header.directory, random);
      repair(bytes);
      put(bytes);
      try {
        const ServingFile file(path, {.verify = round % 8 == 0, .copy = true});
        for_each_variant([&] {
          for (const FrozenCollection& tables : file.collections()) use(tables, random);
        });
        ++served;
      } catch (const ServingFileError& error) {
        refusals.insert(error.what());
      }
    }
  }
  EXPECT_GT(served, rounds / 4);
  for (const char* check :
       {"version", "impossible directory", "ends early", "lacks a table", "lacks a name", "impossible shape",
        "is not where", "does not account", "unsound", "is damaged"}) {
    EXPECT_TRUE(std::ranges::any_of(refusals, [&](const std::string& message) {
      return message.find(check) != std::string::npos;
    })) << check;
  }
}

}  // namespace
}  // namespace hashbag
