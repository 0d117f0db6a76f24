// Zero-filled memory that grows. Large blocks ask for huge pages, and on Linux grow without being copied.
#pragma once

#include <cstddef>
#include <utility>

namespace hashbag {

class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes) { resize(bytes); }
  Pages(const Pages& other) = delete;
  Pages(Pages&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}
  Pages& operator=(Pages other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Pages();

  /// Makes room for at least `bytes`, with some to spare, and keeps the contents; their address may change.
  /// Throws std::bad_alloc with nothing changed.
  void reserve(size_t bytes);

  /// A copy of the first `bytes`.
  Pages copy(size_t bytes) const;

  /// Aligned to 64 bytes.
  template <typename T>
  T* as() const {
    return static_cast<T*>(data_);
  }
  size_t bytes() const { return bytes_; }

 private:
  void resize(size_t bytes);

  void* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace hashbag
