#include "hashbag/serving/descriptor.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "hashbag/core/errors.h"
#include "hashbag/serving/format.h"

namespace hashbag::serving {
namespace {

constexpr size_t kMostAtOnce = size_t{1} << 30;

}  // namespace

// Without O_NONBLOCK, opening a pipe would wait for its other end.
Descriptor::Descriptor(std::filesystem::path path, int flags)
    : path_(std::move(path)), number_(open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)) {
  if (number_ < 0) fail("cannot open");
}

Descriptor::~Descriptor() { close(number_); }

uint64_t Descriptor::size() const {
  struct stat status{};
  if (fstat(number_, &status) != 0) fail("cannot examine");
  if (!S_ISREG(status.st_mode)) {
    reject<ServingFileError>("it is ", S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device",
                             ", not a serving file");
  }
  return static_cast<uint64_t>(status.st_size);
}

void Descriptor::read(std::span<std::byte> bytes, uint64_t offset) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pread(number_, &bytes[done], std::min(bytes.size() - done, kMostAtOnce),
                                static_cast<off_t>(offset + done));
    if (count == 0) reject<ServingFileError>("it is cut short");
    if (count < 0 && errno != EINTR) fail("cannot read");
    done += static_cast<size_t>(std::max<ssize_t>(count, 0));
  }
}

void Descriptor::write(std::span<const std::byte> bytes, uint64_t offset) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pwrite(number_, &bytes[done], std::min(bytes.size() - done, kMostAtOnce),
                                 static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) fail("cannot write");
    done += static_cast<size_t>(std::max<ssize_t>(count, 0));
  }
}

void Descriptor::sync() const {
  if (fsync(number_) != 0) fail("cannot write");
}

void Descriptor::fail(const char* doing) const {
  const std::error_code code(errno, std::generic_category());
  throw std::filesystem::filesystem_error(doing, path_, code);
}

}  // namespace hashbag::serving
