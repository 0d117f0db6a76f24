// An array of plain values that start as zeros. It grows without being copied, where Pages can.
#pragma once

#include "hashbag/cpu/pages.h"

namespace hashbag {

template <typename T>
class Array {
 public:
  Array() = default;
  Array(const Array& other) : pages_(other.pages_.copy(other.bytes())), size_(other.size_) {}
  Array(Array&&) noexcept = default;
  Array& operator=(Array&&) noexcept = default;

  /// Makes the items below `size` exist. Throws std::bad_alloc with nothing changed.
  void grow(size_t size) {
    if (size <= size_) return;
    pages_.reserve(size * sizeof(T));
    size_ = size;
  }

  T& operator[](size_t i) const { return data()[i]; }
  T* data() const { return pages_.as<T>(); }
  size_t size() const { return size_; }
  size_t bytes() const { return size_ * sizeof(T); }

 private:
  Pages pages_;
  size_t size_ = 0;
};

}  // namespace hashbag
