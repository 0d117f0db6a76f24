// The buffer of one all-to-all exchange, and the writing and reading of the messages in it.
#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/scratch.h"

namespace hashbag {

/// Every message, and every run of vectors in one, starts on a cache line.
inline constexpr size_t kLineBytes = 64;

inline size_t aligned(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

/// One message for, or from, each rank. Those of the other ranks lie together in order of rank, as a
/// collective wants them. This rank's own never travels, and comes last.
class Parcels {
 public:
  /// With `own`, this rank's message is the one in that buffer, and `sizes[rank]` is ignored.
  Parcels(std::vector<size_t> sizes, uint32_t rank, std::shared_ptr<const Parcels> own = nullptr);

  uint32_t ranks() const { return static_cast<uint32_t>(parts_.size()); }
  std::span<std::byte> of(uint32_t rank) const { return parts_[rank]; }
  /// The messages that travel.
  std::span<std::byte> remote() const { return {memory_.data(), remote_bytes_}; }

  /// Where each message starts, in a buffer with these sizes and no `own`.
  static std::vector<size_t> offsets(std::span<const size_t> sizes, uint32_t rank);

 private:
  std::shared_ptr<const Parcels> own_;
  Scratch<std::byte> memory_;
  size_t remote_bytes_ = 0;
  std::vector<std::span<std::byte>> parts_;
};

using SharedParcels = std::shared_ptr<const Parcels>;

/// Appends to a message or, without one, only measures it.
class Writer {
 public:
  explicit Writer(std::byte* message = nullptr) : message_(message) {}

  /// Room for the caller to fill; null while measuring.
  template <typename T>
  T* reserve(size_t count, size_t alignment = alignof(T)) {
    const size_t start = aligned(size_, alignment);
    if (message_ != nullptr) std::memset(message_ + size_, 0, start - size_);
    size_ = start + count * sizeof(T);
    return message_ != nullptr ? reinterpret_cast<T*>(message_ + start) : nullptr;
  }

  template <typename T>
  void put(const T* items, size_t count) {
    if (T* to = reserve<T>(count); to != nullptr && count > 0) std::memcpy(to, items, count * sizeof(T));
  }
  template <typename T>
  void put(const T& item) {
    put(&item, 1);
  }
  template <typename T>
  void put_counted(std::span<const T> items) {
    put<uint64_t>(items.size());
    put(items.data(), items.size());
  }

  size_t size() const { return size_; }

 private:
  std::byte* message_;
  size_t size_ = 0;
};

/// Takes from a message, in place, what a Writer put there.
class Reader {
 public:
  explicit Reader(std::span<const std::byte> message) : message_(message) {}

  template <typename T>
  std::span<const T> take(size_t count, size_t alignment = alignof(T)) {
    const size_t start = aligned(at_, alignment);
    if (start > message_.size() || count > (message_.size() - start) / sizeof(T))
      reject<std::runtime_error>("a message from another rank is cut short");
    at_ = start + count * sizeof(T);
    return {reinterpret_cast<const T*>(message_.data() + start), count};
  }
  template <typename T>
  const T& take() {
    return take<T>(1).front();
  }
  template <typename T>
  std::span<const T> take_counted() {
    return take<T>(take<uint64_t>());
  }

 private:
  std::span<const std::byte> message_;
  size_t at_ = 0;
};

/// Calls `write(to, writer)` for each rank: once to measure the message, and once to write it.
template <typename Write>
SharedParcels pack(uint32_t ranks, uint32_t rank, const Write& write) {
  const auto size_of = [&](uint32_t to, std::byte* message) {
    Writer writer(message);
    write(to, writer);
    writer.reserve<std::byte>(0, kLineBytes);
    return writer.size();
  };
  std::vector<size_t> sizes(ranks);
  for (uint32_t to = 0; to < ranks; ++to) sizes[to] = size_of(to, nullptr);
  auto parcels = std::make_shared<const Parcels>(std::move(sizes), rank);
  for (uint32_t to = 0; to < ranks; ++to) size_of(to, parcels->of(to).data());
  return parcels;
}

}  // namespace hashbag
