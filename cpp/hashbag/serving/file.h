// Opens a serving file. Whatever the file holds, no later lookup reads outside it.
#pragma once

#include <filesystem>
#include <string_view>

#include "hashbag/serving/collection.h"

namespace hashbag {

struct OpenOptions {
  /// Reads all rows once and checks their checksums. Without it, opening takes no longer for large tables,
  /// and damage to rows gives wrong vectors.
  bool verify = true;
  /// Reads the file into private memory in place of mapping it.
  bool copy = false;
};

class ServingFile {
 public:
  /// Throws ServingFileError, or std::filesystem::filesystem_error if the system refuses.
  explicit ServingFile(const std::filesystem::path& path, OpenOptions options = {});

  std::span<const FrozenCollection> collections() const { return collections_; }

  /// By its name in the model; "" if the model was the collection itself. Throws std::invalid_argument.
  const FrozenCollection& collection(std::string_view module = "") const;

 private:
  void open(const std::filesystem::path& path, OpenOptions options);

  std::vector<FrozenCollection> collections_;
};

}  // namespace hashbag
