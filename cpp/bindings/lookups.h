// What local and sharded lookups share at the border: batches come in, and values go out.
#pragma once

#include <nanobind/stl/optional.h>

#include <optional>
#include <tuple>

#include "engine.h"

namespace hashbag::python {

using Lengths = nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
/// In the memory of the tables' device.
template <typename T>
using DeviceVector = nb::ndarray<T, nb::ndim<1>, nb::c_contig>;
/// Where its output was, as autograd sees to.
using Gradient = nb::ndarray<const float, nb::ndim<2>>;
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

template <typename Array>
decltype(Batch::lengths) lengths_of(const Array& array) {
  if (array.dtype() == nb::dtype<int32_t>())
    return std::span(static_cast<const int32_t*>(array.data()), array.size());
  if (array.dtype() != nb::dtype<int64_t>()) throw nb::type_error("lengths must be int32 or int64");
  return std::span(static_cast<const int64_t*>(array.data()), array.size());
}

/// Throws unless `out` has `count` values.
float* room_for(size_t count, const DeviceVector<float>& out);

Strided strided(const std::optional<Gradient>& gradient, size_t rows, size_t columns);

// These take a Layout or a ResidentLookup.

/// How many values it has, and the start, rows and columns of each matrix among them.
template <typename Shape>
std::tuple<size_t, std::vector<std::tuple<size_t, size_t, size_t>>> matrices_of(const Shape& layout) {
  if (layout.pooled()) return {layout.floats(), {{0, layout.samples(), layout.width()}}};
  std::vector<std::tuple<size_t, size_t, size_t>> matrices;
  matrices.reserve(layout.outputs().size());
  for (const auto& output : layout.outputs())
    matrices.emplace_back(output.offset, output.bag_count, output.dim);
  return {layout.floats(), std::move(matrices)};
}

template <typename Shape>
std::vector<Strided> by_output(const Shape& layout, const Gradients& gradients) {
  if (layout.pooled()) return layout.split(strided(gradients.at(0), layout.samples(), layout.width()));
  std::vector<Strided> parts;
  parts.reserve(gradients.size());
  for (const auto& output : layout.outputs()) {
    parts.push_back(strided(gradients.at(parts.size()), output.bag_count, output.dim));
  }
  return parts;
}

/// The gradient of a batch's per-id weights, which `write(out)` computes.
template <typename Write>
Capsule per_id(const Layout& layout, const Write& write) {
  Scratch<float> out(layout.batch_ids());
  float* data = out.data();
  write(data);
  return capsule_of(data, {layout.batch_ids()}, owner_of(std::move(out)));
}

}  // namespace hashbag::python
