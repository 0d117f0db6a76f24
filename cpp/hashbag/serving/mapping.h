// A file's bytes in memory, read-only, on huge pages where the system gives them.
#pragma once

#include "hashbag/cpu/pages.h"
#include "hashbag/serving/descriptor.h"

namespace hashbag::serving {

class Mapping {
 public:
  /// Maps the first `bytes`, or with `copy` reads them into private memory. It outlives `file`.
  Mapping(const Descriptor& file, size_t bytes, bool copy);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::span<const std::byte> bytes() const { return {data_, bytes_}; }

 private:
  Pages copy_;
  std::byte* data_ = nullptr;
  size_t bytes_;
};

}  // namespace hashbag::serving
