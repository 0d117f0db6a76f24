// Views of the text columns of a record batch, taken through the Arrow C data interface, so that nothing
// links to libarrow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

// The interface fixes these two layouts and the name of the guard, which lets other headers define them too.
#ifndef ARROW_C_DATA_INTERFACE
#define ARROW_C_DATA_INTERFACE

#define ARROW_FLAG_DICTIONARY_ORDERED 1
#define ARROW_FLAG_NULLABLE 2
#define ARROW_FLAG_MAP_KEYS_SORTED 4

struct ArrowSchema {
  const char *format, *name, *metadata;
  int64_t flags, n_children;
  ArrowSchema **children, *dictionary;
  void (*release)(ArrowSchema*);
  void* private_data;
};

struct ArrowArray {
  int64_t length, null_count, offset, n_buffers, n_children;
  const void** buffers;
  ArrowArray **children, *dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};

#endif

namespace hashbag::features {

/// One column of strings or bytes. A null reads as an empty cell.
struct TextColumn {
  const uint8_t* validity = nullptr;
  const int32_t* offsets = nullptr;
  const char* bytes = nullptr;
  size_t first = 0;

  /// The cells of rows [begin, end), run together.
  std::string_view text(size_t begin, size_t end) const {
    return {bytes + offsets[first + begin], bytes + offsets[first + end]};
  }

  std::string_view operator[](size_t row) const {
    const size_t i = first + row;
    if (validity != nullptr && (validity[i / 8] >> (i % 8) & 1) == 0) return {};
    return text(row, row + 1);
  }
};

struct TextBatch {
  size_t rows = 0;
  std::vector<TextColumn> columns;
};

/// The view is valid until `array` is released. Throws std::invalid_argument unless every column is text.
TextBatch view_text_batch(const ArrowSchema& schema, const ArrowArray& array);

}  // namespace hashbag::features
