// An open file. A failed call throws std::filesystem::filesystem_error, with the path and the system's code.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

namespace hashbag::serving {

class Descriptor {
 public:
  /// `flags` are those of open(2).
  Descriptor(std::filesystem::path path, int flags);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int number() const { return number_; }

  /// Throws ServingFileError for a pipe or a device.
  uint64_t size() const;
  /// Throws ServingFileError if the file ends first.
  void read(std::span<std::byte> bytes, uint64_t offset) const;
  void write(std::span<const std::byte> bytes, uint64_t offset) const;
  void sync() const;

  /// Throws for `errno`.
  [[noreturn]] void fail(const char* doing) const;

 private:
  std::filesystem::path path_;
  int number_;
};

}  // namespace hashbag::serving
