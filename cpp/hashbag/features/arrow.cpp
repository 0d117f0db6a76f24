// Checks an Arrow record batch and builds its column views.
#include "hashbag/features/arrow.h"

#include <stdexcept>
#include <string>

namespace hashbag::features {

TextBatch view_text_batch(const ArrowSchema& schema, const ArrowArray& array) {
  if (schema.release == nullptr || array.release == nullptr || std::string_view(schema.format) != "+s" ||
      schema.n_children != array.n_children) {
    throw std::invalid_argument("expected an Arrow record batch that has not been released");
  }
  TextBatch batch{.rows = static_cast<size_t>(array.length), .columns = {}};
  for (int64_t c = 0; c < array.n_children; ++c) {
    const std::string format = schema.children[c]->format;
    if (format != "u" && format != "z") {
      throw std::invalid_argument("column " + std::to_string(c) + " has the Arrow format \"" + format +
                                  "\", but must be string or binary");
    }
    const ArrowArray& column = *array.children[c];
    batch.columns.push_back({
        .validity = column.null_count == 0 ? nullptr : static_cast<const uint8_t*>(column.buffers[0]),
        .offsets = static_cast<const int32_t*>(column.buffers[1]),
        .bytes = static_cast<const char*>(column.buffers[2]),
        .first = static_cast<size_t>(array.offset + column.offset),
    });
  }
  return batch;
}

}  // namespace hashbag::features
