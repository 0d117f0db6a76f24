#include "hashbag/serving/mapping.h"

#include <sys/mman.h>

namespace hashbag::serving {

Mapping::Mapping(const Descriptor& file, size_t bytes, bool copy) : bytes_(bytes) {
  if (copy) {
    copy_ = Pages(bytes);
    data_ = copy_.as<std::byte>();
    file.read({data_, bytes}, 0);
    return;
  }
  void* mapped = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.number(), 0);
  if (mapped == MAP_FAILED) file.fail("cannot map");
  data_ = static_cast<std::byte*>(mapped);
#ifdef MADV_HUGEPAGE
  madvise(mapped, bytes, MADV_HUGEPAGE);
#endif
}

Mapping::~Mapping() {
  if (copy_.bytes() == 0) munmap(data_, bytes_);
}

}  // namespace hashbag::serving
