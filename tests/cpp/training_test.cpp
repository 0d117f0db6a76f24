// Lookups, gradients and steps on every kernel variant, against the double-precision reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "reference.h"
#include "variants.h"

namespace hashbag {
namespace {

constexpr std::array kAlgorithms = {Algorithm::kSgd, Algorithm::kAdagrad, Algorithm::kRowwiseAdagrad,
                                    Algorithm::kAdam, Algorithm::kRowwiseAdam};

struct Scenario {
  size_t dim = 4;
  Algorithm algorithm = Algorithm::kSgd;
  bool mean = false;
  bool weighted = false;
  size_t samples = 9;
  Id universe = 60;
};

/// Trains one table, which two features share, beside its reference.
class Trial {
 public:
  explicit Trial(const Scenario& scenario)
      : s_(scenario),
        store_({{.name = "t",
                 .dim = static_cast<int64_t>(s_.dim),
                 .features = {"a", "b"},
                 .pooling = s_.mean ? Pooling::kMean : Pooling::kSum}}),
        optimizer_(store_, s_.algorithm, {0}),
        reference_{s_.dim},
        random_(s_.dim) {
    // Half of the ids get chosen rows. The others start from what a lookup reports as their initial values.
    std::vector<Id> all(static_cast<size_t>(s_.universe));
    std::iota(all.begin(), all.end(), Id{0});
    const std::vector<float> chosen = uniform(all.size() / 2 * s_.dim);
    store_.table(0).write(std::span(all).first(all.size() / 2), chosen.data());
    const std::vector<int64_t> lengths = {s_.universe, 0};
    const Scratch<float> initial =
        store_
            .lookup(store_.wire({"a", "b"}), {all, std::span(lengths)}, {.pooled = false, .training = true})
            ->take_values();
    for (size_t i = 0; i < all.size(); ++i) {
      reference_.write(all[i], i < all.size() / 2 ? &chosen[i * s_.dim] : &initial[i * s_.dim]);
    }
  }

  /// Returns the table's rows.
  std::vector<float> run() {
    Hyperparameters settings{.lr = 0.1, .eps = 1e-2, .weight_decay = 0.05, .initial_accumulator = 0.1};
    for (; settings.step <= 3; ++settings.step) {
      for (int64_t pass = 0; pass < settings.step; ++pass) forward_and_backward();
      const float one = 1;
      EXPECT_NEAR(store_.squared_gradient_norm({&one, 1}) / reference_.squared_norm(), 1, 1e-5);
      optimizer_.step({&settings, 1});
      reference_.step(s_.algorithm, settings);
    }
    const Table& table = store_.table(0);
    std::vector<Id> ids(table.size());
    std::vector<float> rows(ids.size() * s_.dim);
    table.ids(ids.data());
    table.read(ids, rows.data());
    for (size_t i = 0; i < rows.size(); ++i)
      note(rows[i], reference_.rows.at(ids[i / s_.dim]).weights[i % s_.dim]);
    EXPECT_LT(worst_, 2e-5);
    return rows;
  }

 private:
  void forward_and_backward() {
    std::vector<int32_t> lengths(2 * s_.samples);
    for (int32_t& length : lengths) length = static_cast<int32_t>(random_() % 5);
    std::vector<Id> ids(std::accumulate(lengths.begin(), lengths.end(), size_t{0}));
    for (Id& id : ids) id = static_cast<Id>(random_() % static_cast<uint64_t>(s_.universe));
    const std::vector<float> weights = s_.weighted ? uniform(ids.size()) : std::vector(ids.size(), 1.0F);
    const std::vector<float> gradient = uniform(lengths.size() * s_.dim);

    Batch batch{ids, std::span<const int32_t>(lengths)};
    if (s_.weighted) batch.weights = weights;
    const auto lookup =
        store_.lookup(store_.wire({"a", "b"}), batch, {.training = true, .for_backward = true});
    const Scratch<float> pooled = lookup->take_values();
    const std::vector<Strided> parts = lookup->split({gradient.data(), lookup->width()});
    std::vector<float> of_weights(ids.size());
    lookup->weight_gradients(store_.tables(), parts, of_weights.data());
    store_.backward(lookup, parts);

    size_t i = 0;
    for (size_t bag = 0; bag < lengths.size(); ++bag) {
      const size_t at = (bag % s_.samples * 2 + bag / s_.samples) * s_.dim;
      const double share = s_.mean ? 1.0 / std::max(lengths[bag], 1) : 1.0;
      Values sum(s_.dim);
      for (int32_t k = 0; k < lengths[bag]; ++k, ++i) {
        const Values& row = reference_.rows.at(ids[i]).weights;
        for (size_t c = 0; c < s_.dim; ++c) sum[c] += share * weights[i] * row[c];
        note(of_weights[i], share * std::inner_product(row.begin(), row.end(), &gradient[at], 0.0));
        reference_.add_gradient(ids[i], &gradient[at], share * weights[i]);
      }
      for (size_t c = 0; c < s_.dim; ++c) note(pooled[at + c], sum[c]);
    }
  }

  std::vector<float> uniform(size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random_() % 2001) / 2000 - 0.5F;
    return values;
  }

  void note(double found, double expected) {
    const double error = std::abs(found - expected) / (1 + std::abs(expected));
    worst_ = std::isnan(error) ? INFINITY : std::max(worst_, error);
  }

  Scenario s_;
  Store store_;
  Optimizer optimizer_;
  Reference reference_;
  std::mt19937_64 random_;
  double worst_ = 0;
};

class Dimension : public testing::TestWithParam<size_t> {};
INSTANTIATE_TEST_SUITE_P(EveryShape, Dimension,
                         testing::Values(1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 24, 31, 32, 33, 48, 49, 64,
                                         128, 256, 1000));

TEST_P(Dimension, EveryOptimizerAndPoolingAgreesWithTheReference) {
  for_each_variant([] {
    for (const Algorithm algorithm : kAlgorithms) {
      for (const int mode : {0, 1, 2, 3}) {
        SCOPED_TRACE(testing::Message() << "algorithm " << static_cast<int>(algorithm) << ", mode " << mode);
        Trial({.dim = GetParam(), .algorithm = algorithm, .mean = mode % 2 == 1, .weighted = mode >= 2})
            .run();
      }
    }
  });
}

TEST(Training, TheWidestRowsAgreeWithTheReference) {
  for_each_variant([] {
    Trial({.dim = kMaxDim, .algorithm = Algorithm::kRowwiseAdam, .samples = 3, .universe = 6}).run();
  });
}

TEST(Training, ALargeTableGivesTheSameBitsOnAnyNumberOfThreads) {
  const auto train = [](int threads) {
    set_num_threads(threads);
    std::vector<float> rows =
        Trial({.algorithm = Algorithm::kAdam, .weighted = true, .samples = 6000, .universe = 30'000}).run();
    set_num_threads(0);
    return rows;
  };
  const std::vector<float> alone = train(1);
  EXPECT_EQ(train(2), alone);
  EXPECT_EQ(train(19), alone);
}

}  // namespace
}  // namespace hashbag
