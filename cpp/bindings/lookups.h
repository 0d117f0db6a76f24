// What local and sharded lookups share at the border: batches come in, and values go out.
#pragma once

#include <nanobind/stl/optional.h>

#include <optional>

#include "engine.h"

namespace hashbag::python {

using Lengths = nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Gradient = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
/// One for a pooled lookup; one for each output of an unpooled lookup.
using Gradients = std::vector<std::optional<Gradient>>;

/// A batch that keeps its memory alive.
struct HeldBatch : Batch {
  HeldBatch(Vector<Id> given_ids, Lengths given_lengths, bool offsets,
            std::optional<Vector<float>> given_weights, std::optional<int64_t> stated_samples);
  explicit HeldBatch(const std::shared_ptr<const BatchCopy>& copy) : Batch(copy->batch()), copy_(copy) {}

 private:
  std::shared_ptr<const BatchCopy> copy_;
  Vector<Id> ids_;
  Lengths lengths_;
  std::optional<Vector<float>> weights_;
};

/// The values as one matrix, or as one for each output.
nb::list outputs_of(const Layout& layout, Scratch<float> values);

std::vector<Strided> by_output(const Layout& layout, const Gradients& gradients);

/// The gradient of a batch's per-id weights, which `write(out)` computes.
template <typename Write>
Capsule per_id(const Layout& layout, const Write& write) {
  Scratch<float> out(layout.batch_ids());
  float* data = out.data();
  write(data);
  return capsule_of(data, {layout.batch_ids()}, owner_of(std::move(out)));
}

}  // namespace hashbag::python
