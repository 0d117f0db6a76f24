// Uninitialised arrays for one batch's work and outputs. Their memory is recycled, because a fresh page
// costs more than the lookup that fills it.
#pragma once

#include <cstddef>

#include "hashbag/cpu/pages.h"

namespace hashbag {

namespace detail {
Pages take_block(size_t bytes);
void give_back(Pages block) noexcept;
}  // namespace detail

/// Returns the memory kept for reuse to the system. What lies unused for long is returned in any case.
void release_scratch() noexcept;

template <typename T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(size_t count) : block_(detail::take_block(count * sizeof(T))) {}
  Scratch(Scratch&&) noexcept = default;
  Scratch& operator=(Scratch other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }
  ~Scratch() {
    if (block_.bytes() > 0) detail::give_back(std::move(block_));
  }

  /// Null if default-constructed.
  T* data() const { return block_.as<T>(); }
  T& operator[](size_t i) const { return data()[i]; }

  /// Makes room for `count` items; the contents may be lost.
  T* fit(size_t count) {
    if (count * sizeof(T) > block_.bytes()) *this = Scratch(count);
    return data();
  }

 private:
  Pages block_;
};

}  // namespace hashbag
