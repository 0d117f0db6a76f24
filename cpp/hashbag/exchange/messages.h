// What trainers tell owners. All ranks run the same version on machines of the same byte order.
//
// Request:    counted released tickets; its own ticket; counted Segments; then for each segment its ids, its
//             offsets, its weights and its repeats, those that it has.
// Reply:      for each segment a vector for each bag, from the start of a cache line.
// Gradients:  counted tables and settings (from the first trainer only); the counted tables that have a
//             gradient, for any owner; counted Deliveries; then for each one that is not kKept, its mask if
//             it is kMasked, and its vectors from the start of a cache line.
#pragma once

#include <cstdint>

namespace hashbag {

/// Names one lookup of one trainer, from its request until the trainer releases it.
using Ticket = uint64_t;

/// The bags that one owner sums from one table. For the rows exchange they are distinct ids, a bag each.
struct Segment {
  uint32_t table;
  uint32_t bags;
  uint32_t ids;
  uint8_t has_offsets;  ///< Otherwise all bags have the same length.
  uint8_t has_weights;
  uint8_t has_repeats;  ///< For a table that counts occurrences, in the rows exchange.
  uint8_t frozen;
};

/// The gradient of one segment, from one backward pass.
struct Delivery {
  enum class Kind : uint32_t {  // NOLINT(performance-enum-size): so that no padding is sent
    kWhole,
    kMasked,  ///< A byte for each bag says whether any gradient reached it.
    kKept,    ///< The owner has it from a norm.
  };

  Ticket ticket;
  uint32_t pass;
  uint32_t table;
  float scale;
  Kind kind;
};

}  // namespace hashbag
