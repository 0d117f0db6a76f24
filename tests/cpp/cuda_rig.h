// One store and its optimizer, on the CPU, on a GPU under the host's direction, or resident there, behind one
// interface. The GPU is a real one or the emulator's.
#pragma once

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "hashbag/cuda/device.h"
#include "hashbag/cuda/resident.h"
#include "hashbag/hashbag.h"
#ifdef HASHBAG_EMULATED
#include "emulator.h"
#endif

namespace hashbag {

using Floats = std::vector<float>;

/// A copy of an array in a device's memory, or for a null device in the host's.
template <typename T>
class Placed {
 public:
  Placed(Device* device, const std::vector<T>& values) : device_(device), host_(values) {
    if (device != nullptr) memory_ = device->allocate(values.size() * sizeof(T), false);
    set(values);
  }

  T* data() { return device_ != nullptr ? reinterpret_cast<T*>(memory_.get()) : host_.data(); }
  std::span<const T> span() { return {data(), host_.size()}; }
  const std::shared_ptr<std::byte>& owner() const { return memory_; }
  void set(const std::vector<T>& values) {
    std::ranges::copy(values, host_.begin());
    if (device_ != nullptr) device_->copy(data(), values.data(), values.size() * sizeof(T));
  }
  const std::vector<T>& get() {
    if (device_ != nullptr) device_->copy(host_.data(), data(), host_.size() * sizeof(T));
    return host_;
  }

 private:
  Device* device_;
  std::vector<T> host_;
  std::shared_ptr<std::byte> memory_;
};

inline Floats noise(size_t count, uint64_t seed) {
  Floats values(count);
  for (float& value : values) value = static_cast<float>(mix64(seed += kGolden) >> 40) * 0x1p-23F - 1;
  return values;
}

struct Input {
  std::vector<std::string> keys;
  std::vector<Id> ids{};
  std::vector<int64_t> lengths{};
  Floats weights{};
  bool pooled = true;
  bool training = true;
  // How a resident lookup is given it.
  bool as_offsets = false;
  bool narrow = false;
  bool counted = true;
  bool borrowed = false;

  /// Bags of up to `longest` of `distinct` ids, which lie all over the range of ids.
  static Input random(std::vector<std::string> keys, size_t samples, uint32_t longest, uint32_t distinct,
                      uint64_t seed) {
    Input input{std::move(keys)};
    std::mt19937_64 draw(seed);
    for (size_t bag = 0; bag < samples * input.keys.size(); ++bag) {
      input.lengths.push_back(static_cast<int64_t>(draw() % (longest + 1)));
      for (int64_t i = 0; i < input.lengths.back(); ++i)
        input.ids.push_back(static_cast<Id>(mix64(draw() % distinct)));
    }
    return input;
  }

  std::vector<int64_t> ids_per_key() const {
    std::vector<int64_t> counts(keys.size());
    for (size_t bag = 0; bag < lengths.size(); ++bag)
      counts[bag / (lengths.size() / keys.size())] += lengths[bag];
    return counts;
  }
};

enum class Mode : uint8_t { kCpu, kDirected, kResident };

class Rig {
 public:
  /// What a lookup gave: each output's vectors with no gaps, and the gradient of the per-id weights.
  struct Seen {
    Floats values;
    Floats weight_gradients;
  };

  Rig(Mode mode, std::vector<TableConfig> configs, Algorithm algorithm)
      : device(mode == Mode::kCpu ? nullptr : cuda::device(0)),
        store(placed(std::move(configs)), 7),
        optimizer(store, algorithm, all()) {
    if (mode == Mode::kResident) resident = std::make_unique<cuda::Resident>(store, all());
  }

  /// A lookup and, if it trains, a backward pass in which output `o` gets `gradient_of(o, ...)`.
  Seen pass(const Input& input, uint64_t seed, float spoiler = 0) {
    Device* const of_batch = resident ? device.get() : nullptr;
    std::vector<int64_t> bounds = input.lengths;
    if (input.as_offsets) {
      bounds.insert(bounds.begin(), 0);
      std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
    }
    Placed ids(of_batch, input.ids), wide(of_batch, bounds);
    Placed narrow(of_batch, std::vector<int32_t>(bounds.begin(), bounds.end()));
    Placed weights(of_batch, input.weights);
    Batch batch{.ids = ids.span(), .lengths = wide.span(), .is_offsets = input.as_offsets};
    if (input.narrow) batch.lengths = narrow.span();
    if (!input.weights.empty()) batch.weights = weights.span();

    const Wiring wiring = store.wire(input.keys);
    const LookupOptions options{input.pooled, input.training, input.training};
    const std::vector<int64_t> counts = input.ids_per_key();
    std::optional<cuda::ResidentLookup> there;
    std::shared_ptr<Lookup> here;
    std::vector<Place> places;
    if (resident) {
      there.emplace(store.tables(), wiring, batch, options,
                    input.counted ? std::optional<std::span<const int64_t>>(counts) : std::nullopt);
      for (const auto& o : there->outputs()) {
        places.push_back({o.offset, o.stride, o.dim, 0, o.bag_count});
        if (!there->by_position()) continue;
        places.back().first = std::accumulate(counts.begin(), counts.begin() + o.key, int64_t{0});
        places.back().count = static_cast<size_t>(counts[o.key]);
      }
    } else {
      here = std::make_shared<Lookup>(store.tables(), wiring, batch, options);
      for (const Output& o : here->outputs()) places.push_back({o.offset, o.stride, o.dim, 0, o.bag_count});
    }
    Floats upstream(there ? there->floats() : here->floats(), NAN);
    Placed out(device.get(), upstream);
    there ? resident->run(*there, out.data()) : here->run(store.tables(), input.training, out.data());

    Seen seen;
    const Floats& values = reads_back ? out.get() : upstream;
    for (size_t o = 0; o < places.size(); ++o) {
      const Place& at = places[o];
      const Floats gradient = gradient_of(o, at.count * at.dim, seed);
      for (size_t i = 0; i < gradient.size(); ++i) {
        const size_t k = at.offset + (at.first + i / at.dim) * at.stride + i % at.dim;
        seen.values.push_back(values[k]);
        upstream[k] = gradient[i] + (o == 0 && i + 1 == gradient.size() ? spoiler : 0);
      }
    }
    if (!input.training) return seen;

    Placed flowing(device.get(), upstream);
    std::vector<Strided> gradients(places.size());
    for (size_t o = 0; o < places.size(); ++o) {
      if (!upstream.empty() && o != unreached)
        gradients[o] = {flowing.data() + places[o].offset, places[o].stride};
    }
    if (batch.weights) {
      Placed per_id(of_batch, Floats(input.ids.size(), NAN));
      there ? resident->weight_gradients(*there, gradients, per_id.data())
            : here->weight_gradients(store.tables(), gradients, per_id.data());
      seen.weight_gradients = per_id.get();
    }
    there ? resident->backward(*there, gradients, input.borrowed ? flowing.owner() : nullptr)
          : store.backward(here, gradients);
    return seen;
  }

  static Floats gradient_of(size_t output, size_t floats, uint64_t seed) {
    return noise(floats, mix64(seed) + output);
  }

  std::vector<Hyperparameters> next_settings() {
    settings.step = ++steps;
    return {store.tables().size(), settings};
  }
  void step() { resident ? resident->step(optimizer, next_settings()) : optimizer.step(next_settings()); }
  void scale(float by) { resident ? resident->scale_gradients(by) : store.scale_gradients(by); }
  void drop(size_t t) { resident ? resident->drop_gradient(t) : store.drop_gradient(t); }
  double squared_norm() {
    const Floats scales(store.tables().size(), 0.5F);
    return resident ? resident->squared_gradient_norm(scales) : store.squared_gradient_norm(scales);
  }
  bool overflowed(uint32_t t) {
    return resident ? resident->overflowed({&t, 1}) : store.gradient(t).overflowed;
  }

  Table& table(size_t t) {
    if (resident) resident->pull();
    return store.table(t);
  }
  std::vector<Id> ids(size_t t) {
    std::vector<Id> held(table(t).size());
    table(t).ids(held.data());
    return held;
  }
  Floats read(size_t t, const Matrix& from) {
    const std::vector<Id> held = ids(t);
    Floats values(held.size() * from.width());
    if (!values.empty()) table(t).read(held, from, values.data());
    return values;
  }
  Floats rows(size_t t) { return read(t, table(t).weights()); }
  Floats state(size_t t) { return read(t, optimizer.state(t)); }

  std::shared_ptr<Device> device;
  Store store;
  Optimizer optimizer;
  std::unique_ptr<cuda::Resident> resident;
  Hyperparameters settings{.lr = 0.05, .eps = 1e-3, .weight_decay = 0.1, .initial_accumulator = 0.2};
  int64_t steps = 0;
  bool reads_back = true;
  size_t unreached = SIZE_MAX;  ///< An output that gets no gradient.

 private:
  struct Place {
    size_t offset, stride, dim, first, count;
  };

  std::vector<TableConfig> placed(std::vector<TableConfig> configs) const {
    for (TableConfig& config : configs) {
      if (device) config.memory = {.kind = Memory::Kind::kDevice, .device = device};
    }
    return configs;
  }
  std::vector<uint32_t> all() const {
    std::vector<uint32_t> tables(store.tables().size());
    std::iota(tables.begin(), tables.end(), 0);
    return tables;
  }
};

/// Within `tolerance`, relative to values beyond 1; zero asks for equality.
template <typename Expected>
testing::AssertionResult near(const Floats& found, const std::vector<Expected>& expected, double tolerance) {
  if (found.size() != expected.size())
    return testing::AssertionFailure() << found.size() << " values, not " << expected.size();
  for (size_t i = 0; i < found.size(); ++i) {
    if (!(std::abs(found[i] - expected[i]) <= tolerance * std::max<double>(1, std::abs(expected[i]))))
      return testing::AssertionFailure() << "value " << i << " is " << found[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

inline void expect_same_tables(Rig& found, Rig& expected, double tolerance) {
  for (size_t t = 0; t < expected.store.tables().size(); ++t) {
    SCOPED_TRACE(expected.table(t).config().name);
    ASSERT_TRUE(found.ids(t) == expected.ids(t));
    EXPECT_TRUE(near(found.rows(t), expected.rows(t), tolerance));
    EXPECT_TRUE(near(found.state(t), expected.state(t), tolerance));
    EXPECT_EQ(found.table(t).steps(), expected.table(t).steps());
    EXPECT_EQ(found.table(t).stats().admitted, expected.table(t).stats().admitted);
  }
}

/// On the emulator, work runs only when the host waits for it.
class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(cuda::why_unusable(), "");
#ifdef HASHBAG_EMULATED
    emulator::defer(true);
    emulator::limit_memory(SIZE_MAX);
#endif
    shuffle(0);
  }

  /// A real GPU shuffles by itself.
  static void shuffle([[maybe_unused]] uint64_t seed) {
#ifdef HASHBAG_EMULATED
    emulator::shuffle(seed);
#endif
  }
};

}  // namespace hashbag
