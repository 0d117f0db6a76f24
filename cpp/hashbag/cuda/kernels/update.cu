// The kernels that sum gradients by row, for an update or a norm.
//
// A row's shares are cut, from its first on, into chunks of 64, and those into chunks of 64 again. Whole
// chunks are summed ahead by groups of their own, so that a hot row delays nothing, and the order of a row's
// sum depends only on how many shares it has. Each whole chunk covers one multiple of its size among all the
// shares' positions, which says who sums it and where the sum is kept.
#include "hashbag/cuda/kernels.h"
#include "hashbag/cuda/kernels/quad.h"

namespace hashbag::cuda {
namespace {

constexpr uint32_t kChunk = 64, kLargeChunk = kChunk * kChunk;
constexpr size_t kNormBlocks = kMostBlocks / 16 + 2;

HASHBAG_SHARED uint32_t chunks_in(uint32_t shares, uint32_t size) { return (shares + size - 1) / size; }
HASHBAG_SHARED size_t partial_pitch(const Sums& sums) {
  return chunks_in(sums.widest, kQuad) * size_t{kQuad};
}

/// The sum of the chunk of `size` shares that begins at `first`.
HASHBAG_DEVICE float* partial(const Sums& sums, uint32_t first, uint32_t size) {
  const uint32_t before = size == kChunk ? 0 : chunks_in(sums.most_shares, kChunk);
  return sums.partials + (before + chunks_in(first, size)) * partial_pitch(sums);
}

/// Sums `count` shares from `first` on, through the chunks of up to `largest` shares. Each is scaled first,
/// since under loss scaling finite shares may have a sum that is not.
HASHBAG_DEVICE Quad sum_shares(const Sums& sums, uint32_t first, uint32_t count, float scale, Part part,
                               uint32_t largest = kLargeChunk) {
  Quad sum{};
  for (const uint32_t end = first + count; first < end;) {
    Share shares[kInFlight];
    bool unscaled[kInFlight];
    Quad values[kInFlight];
    HASHBAG_UNROLL
    for (uint32_t k = 0; k < kInFlight; ++k) {
      const uint32_t usable = least(end - first, largest);
      unscaled[k] = usable > 0 && usable < kChunk;
      shares[k] = {};
      if (unscaled[k]) {
        shares[k] = sums.shares[first++];
      } else if (usable > 0) {
        const uint32_t size = usable >= kLargeChunk ? kLargeChunk : kChunk;
        shares[k] = {partial(sums, first, size), 1.0F};
        first += size;
      }
    }
    HASHBAG_UNROLL
    for (uint32_t k = 0; k < kInFlight; ++k)
      values[k] = shares[k].gradient != nullptr ? part.load(shares[k].gradient) : Quad{};
    HASHBAG_UNROLL
    for (uint32_t k = 0; k < kInFlight; ++k) sum.add(values[k], shares[k].weight * (unscaled[k] ? scale : 1));
  }
  return sum;
}

__global__ void __launch_bounds__(kBlock, 4) chunks_kernel(Sums sums, uint32_t size) {
  const uint32_t count = *sums.count;
  if (count == 0) return;
  const Group group(sums.widest);
  for (uint32_t c = group.number; c < chunks_in(sums.starts[count], size); c += group.count) {
    const uint32_t e = last_at_most(sums.starts, 1, count, c * size);
    const uint32_t first = c * size - (c * size - sums.starts[e]) % size;
    if (first + size > sums.starts[e + 1]) continue;
    const Target& target = sums.targets[sums.entries[e].target];
    const uint32_t dim = target.table.width;
    for (uint32_t column = group.first_column(); column < dim; column += group.column_step()) {
      const Part part(column, dim);
      part.store(partial(sums, first, size),
                 sum_shares(sums, first, size, target.coefficients.gradient_scale, part, size / kChunk));
    }
  }
}

/// The squared norm of an entry's gradient. Leaves the lane's last columns of that in `last`.
HASHBAG_DEVICE float sum_squares(const Sums& sums, uint32_t e, const Target& target, Group group,
                                 Quad& last) {
  const uint32_t dim = target.table.width, first = sums.starts[e];
  float squares = 0;
  for (uint32_t column = group.first_column(); column < dim; column += group.column_step()) {
    last = sum_shares(sums, first, sums.starts[e + 1] - first, target.coefficients.gradient_scale,
                      {column, dim});
    squares += last.dot(last);
  }
  return group.sum(squares);
}

template <typename Rule>
__global__ void __launch_bounds__(kBlock, Rule::kPerValue + Rule::kPerRow > 0 ? 3 : 4)
    update_kernel(Sums sums) {
  const Group group(sums.widest);
  for (uint32_t e = group.number, count = *sums.count; e < count; e += group.count) {
    const Entry entry = sums.entries[e];
    const uint32_t first = sums.starts[e], shares = sums.starts[e + 1] - first;
    if (entry.row == kNoRow) continue;
    const Target& target = sums.targets[entry.target];
    const Coefficients& c = target.coefficients;
    const uint32_t dim = target.table.width;
    const Format format = target.table.format;
    float* const state = static_cast<float*>(target.state.data) + entry.row * target.state.pitch;

    Quad gradient{};
    float factor = 0;
    if constexpr (Rule::kPerRow > 0) {
      float* const per_row = state + Rule::kPerValue * dim;
      float kept = group.lane == 0 ? *per_row : 0;
      const float mean_square =
          sum_squares(sums, e, target, group, gradient) * (1.0F / static_cast<float>(dim));
      if (group.lane == 0) {
        factor = Rule::template row_factor<Math>(c, mean_square, kept);
        *per_row = kept;
      }
      factor = group.first(factor);
    }

    for (uint32_t column = group.first_column(); column < dim; column += group.column_step()) {
      const Part part(column, dim);
      std::byte* const row = row_of(target.table, entry.row);
      const Quad stored = part.load_stored(row, format);
      Quad states[Rule::kPerValue + 1];
      HASHBAG_UNROLL
      for (uint32_t s = 0; s != Rule::kPerValue; ++s) states[s] = part.load(state + size_t{s} * dim);
      if (Rule::kPerRow == 0 || dim > group.column_step())
        gradient = sum_shares(sums, first, shares, c.gradient_scale, part);

      Quad weights =
          entry.is_new ? part.initial(target.initial, entry.id, format) : Part::widen(stored, format);
      HASHBAG_UNROLL
      for (uint32_t k = 0; k < kQuad; ++k) {
        float kept[Rule::kPerValue + 1];
        HASHBAG_UNROLL
        for (uint32_t s = 0; s != Rule::kPerValue; ++s) kept[s] = states[s].at[k];
        weights.at[k] = rules::updated<Rule, Math>(c, weights.at[k], gradient.at[k], kept, factor);
        HASHBAG_UNROLL
        for (uint32_t s = 0; s != Rule::kPerValue; ++s) states[s].at[k] = kept[s];
      }
      part.store_stochastic(row, format, weights, RoundingNoise::of(c.rounding_key, entry.id));
      HASHBAG_UNROLL
      for (uint32_t s = 0; s != Rule::kPerValue; ++s) part.store(state + size_t{s} * dim, states[s]);
    }
  }
}

__global__ void __launch_bounds__(kBlock) norm_kernel(Sums sums, bool with_absent, double* parts) {
  const Group group(sums.widest);
  double total = 0;
  for (uint32_t e = group.number, count = *sums.count; e < count; e += group.count) {
    const Entry entry = sums.entries[e];
    Quad unused;
    if (with_absent || entry.row != kNoRow)
      total += sum_squares(sums, e, sums.targets[entry.target], group, unused);
  }
  if (group.lane == 0) parts[group.number] = total;
}

void sum_chunks(cudaStream_t stream, const Sums& sums) {
  for (const uint32_t size : {kChunk, kLargeChunk}) {
    if (sums.most_shares < size) return;
    launch(stream, blocks_for(chunks_in(sums.most_shares, size), sums.widest), chunks_kernel, sums, size);
  }
}

size_t norm_blocks(const Sums& sums) { return blocks_for(sums.most_entries, sums.widest, kNormBlocks); }

}  // namespace

size_t partial_floats(const Sums& sums) {
  return (chunks_in(sums.most_shares, kChunk) + chunks_in(sums.most_shares, kLargeChunk)) *
         partial_pitch(sums);
}

void update(cudaStream_t stream, const Sums& sums, Algorithm algorithm) {
  sum_chunks(stream, sums);
  rules::visit(algorithm, [&](auto rule) {
    launch(stream, blocks_for(sums.most_entries, sums.widest), update_kernel<decltype(rule)>, sums);
  });
}

size_t norm_parts(const Sums& sums) { return (norm_blocks(sums) * kBlock) >> lane_bits(sums.widest); }

void squared_norm(cudaStream_t stream, const Sums& sums, bool with_absent, double* parts) {
  sum_chunks(stream, sums);
  launch(stream, norm_blocks(sums), norm_kernel, sums, with_absent, parts);
}

}  // namespace hashbag::cuda
