// The memories that a table can lie in, and a block of zeros that grows in any of them.
#pragma once

#include <memory>
#include <string>

#include "hashbag/cpu/pages.h"
#include "hashbag/store/device.h"

namespace hashbag {

struct Memory {
  enum class Kind : uint8_t { kHeap, kNuma, kFile, kDevice };

  Kind kind = Kind::kHeap;
  int node = 0;
  /// Made if it is missing. Its files have no names, so they go with the process.
  std::string folder{};
  std::shared_ptr<Device> device{};

  bool operator==(const Memory&) const = default;

  /// Throws, naming the table, unless blocks can be made here.
  void check(const std::string& table) const;
};

class Block {
 public:
  explicit Block(Memory memory = {});
  Block(Block&&) noexcept;
  Block& operator=(Block&&) noexcept;
  ~Block();

  /// Makes room for at least `bytes` and keeps the contents, whose address may change. Throws std::bad_alloc,
  /// or for a full disk std::system_error, with nothing changed.
  void reserve(size_t bytes) {
    if (bytes > bytes_) enlarge(bytes);
  }

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  const Memory& memory() const { return memory_; }

 private:
  class Mapping;

  void enlarge(size_t bytes);

  Memory memory_;
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
  Pages pages_;
  std::unique_ptr<Mapping> mapping_;
  std::shared_ptr<std::byte> on_device_;
};

}  // namespace hashbag
