// Tests of cell parsing, batch encoding, the click generator and the metrics.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "hashbag/features/cells.h"
#include "hashbag/features/clicks.h"
#include "hashbag/features/encode.h"
#include "hashbag/features/metrics.h"

namespace hashbag::features {
namespace {

/// Owns the Arrow buffers of one column.
struct OwnedColumn {
  std::string bytes;
  std::vector<int32_t> offsets{0};

  explicit OwnedColumn(const std::vector<std::string>& cells) {
    for (const std::string& cell : cells) {
      bytes += cell;
      offsets.push_back(static_cast<int32_t>(bytes.size()));
    }
  }
  TextColumn view() const { return {.offsets = offsets.data(), .bytes = bytes.data()}; }
};

struct OwnedSamples {
  std::vector<float> labels;
  std::vector<float> dense;
  std::vector<int64_t> ids;

  OwnedSamples(size_t count, size_t dense_features, size_t sparse_features)
      : labels(count), dense(count * dense_features), ids(count * sparse_features) {}
  SampleBuffers view() { return {labels, dense, ids}; }
};

Encoded encode_columns(const std::vector<std::string>& labels, const std::vector<std::string>& numbers,
                       const std::vector<std::string>& tokens, OwnedSamples& out) {
  const OwnedColumn label(labels), number(numbers), token(tokens);
  return encode({labels.size(), {token.view(), label.view(), number.view()}}, {1, {2}, {0}}, out.view());
}

TEST(Cells, NumbersAreReadInEveryUsualSpelling) {
  for (const char* text :
       {"260", "+260", "260.", "260.0", "260.0000", "260,00", "2.6e2", "2600E-1", "0260"}) {
    EXPECT_EQ(parse_number(text), 260.0) << text;
  }
  EXPECT_EQ(parse_number("-.5"), -0.5);
  EXPECT_EQ(parse_number("0,125"), 0.125);
}

TEST(Cells, AmbiguousInfiniteAndMalformedNumbersAreRefused) {
  for (const char* text :
       {"", "-", ".", "1,382", "1.382", "1.382.000", "1 382", "1e", "1e999", "inf", "0x10", "--1"}) {
    EXPECT_EQ(parse_number(text), std::nullopt) << text;
  }
}

TEST(Cells, LabelsAreZeroOrOne) {
  for (const char* text : {"1", "1.0", "TRUE"}) EXPECT_EQ(parse_label(text), true) << text;
  for (const char* text : {"0", "0,0", "False"}) EXPECT_EQ(parse_label(text), false) << text;
  for (const char* text : {"", "2", "-1", "0.5", "NA"}) EXPECT_EQ(parse_label(text), std::nullopt) << text;
}

TEST(Cells, TokensThatBreakNumericParsersStayDistinct) {
  std::set<int64_t> ids;
  for (const char* text : {"80000000", "ffffffff", "05e12345", "00000000", ""}) ids.insert(token_id(text));
  EXPECT_EQ(ids.size(), 5);
  EXPECT_EQ(token_id("NULL"), token_id(""));
}

TEST(Encode, SkipsBlankRowsAndCompressesNumbers) {
  OwnedSamples out(4, 1, 1);
  const Encoded encoded =
      encode_columns({"1", "", " 0", "0"}, {"-3", " ", "", "7"}, {"a", "", "b", " a "}, out);
  ASSERT_EQ(encoded.samples, 3);
  EXPECT_EQ(out.labels, (std::vector<float>{1, 0, 0, 0}));
  EXPECT_FLOAT_EQ(out.dense[0], -std::log(4.0F));
  EXPECT_EQ(out.dense[1], 0);
  EXPECT_FLOAT_EQ(out.dense[2], std::log(8.0F));
  EXPECT_EQ(out.ids[0], out.ids[2]);
  EXPECT_NE(out.ids[0], out.ids[1]);
}

TEST(Encode, ReportsTheFirstBadCellOfALargeBatch) {
  std::vector<std::string> labels(5000, "0"), numbers(5000, "1");
  numbers[2700] = "x";
  for (size_t row = 2701; row < labels.size(); ++row) labels[row] = "2";
  OwnedSamples out(5000, 1, 1);
  const BadCell bad = encode_columns(labels, numbers, labels, out).bad_cell.value_or(BadCell{});
  EXPECT_EQ(bad.row, 2700);
  EXPECT_EQ(bad.column, 2);
  EXPECT_EQ(bad.fault, Fault::kNumber);
}

TEST(Encode, RefusesBuffersAndRolesThatDoNotFit) {
  OwnedSamples out(1, 1, 1);
  EXPECT_THROW(encode_columns({"0", "1"}, {"1", "1"}, {"a", "b"}, out), std::invalid_argument);
  const OwnedColumn only({"0"});
  EXPECT_THROW(encode({1, {only.view()}}, {0, {0}, {1}}, out.view()), std::invalid_argument);
}

TEST(Clicks, ASampleDependsOnlyOnTheSeedAndItsNumber) {
  const auto ids = [](uint64_t seed, uint64_t first, size_t count) {
    OwnedSamples out(count, kClickDenseFeatures, kClickSparseFeatures);
    generate_clicks(seed, first, out.view());
    return std::vector<int64_t>(out.ids.end() - kClickSparseFeatures, out.ids.end());
  };
  EXPECT_EQ(ids(1, 0, 3000), ids(1, 2999, 1));
  EXPECT_NE(ids(1, 2999, 1), ids(2, 2999, 1));
}

TEST(Metrics, AucCountsATieAsHalf) {
  // Of the six pairs, the positive wins four and ties one.
  const std::vector<float> scores = {0.1F, 0.4F, 0.4F, 0.6F, 0.9F}, labels = {0, 0, 1, 0, 1};
  EXPECT_EQ(auc(scores, labels), 4.5 / 6);
}

TEST(Metrics, UndefinedScoresAreAbsentAndBadInputThrows) {
  const std::vector<float> ones = {1, 1}, nan = {0, std::numeric_limits<float>::quiet_NaN()};
  EXPECT_EQ(auc(ones, ones), std::nullopt);
  EXPECT_EQ(log_loss({}, {}), std::nullopt);
  EXPECT_THROW(auc(nan, ones), std::invalid_argument);
  EXPECT_THROW(log_loss(ones, {}), std::invalid_argument);
}

TEST(Metrics, LogLossSurvivesHugeLogits) {
  const std::vector<float> logits = {1000, 1000, 0}, labels = {1, 0, 1};
  EXPECT_DOUBLE_EQ(log_loss(logits, labels).value_or(0), (1000 + std::log(2.0)) / 3);
}

}  // namespace
}  // namespace hashbag::features
