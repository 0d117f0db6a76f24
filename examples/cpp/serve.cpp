// Serves pooled vectors from several threads, without Python or torch. It writes a small file first; one from
// `hashbag.export` opens the same way.
#include <hashbag/hashbag.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <future>
#include <iostream>
#include <vector>

namespace {

/// The row of id n is (n, -n).
void write(const std::filesystem::path& path) {
  hashbag::ServingWriter writer(path, {{.tables = {{.name = "item", .dim = 2}}}}, hashbag::Encoding::kInt8);
  const std::vector<hashbag::Id> ids = {1, 20, 300};
  for (const hashbag::Id id : writer.begin_table(ids)) {
    writer.write(std::vector{static_cast<float>(id), -static_cast<float>(id)});
  }
  writer.finish();
}

bool serve(const std::filesystem::path& path) {
  const hashbag::ServingFile file(path);
  const hashbag::FrozenCollection& tables = file.collection();
  const hashbag::Wiring wiring = tables.wire({"item"});

  const auto request = [&](std::vector<hashbag::Id> ids) {
    hashbag::set_num_threads(1);  // each request has a thread of its own already
    const std::vector<int32_t> lengths = {static_cast<int32_t>(ids.size())};
    return tables.lookup(wiring, {ids, std::span(lengths)}).values[0];
  };
  auto seen = std::async(std::launch::async, request, std::vector<hashbag::Id>{1, 20, 300});
  auto unseen = std::async(std::launch::async, request, std::vector<hashbag::Id>{-7});
  const float sum = seen.get();
  const float zero = unseen.get();
  std::cout << "three ids pool to " << sum << ", and an unseen one to " << zero << '\n';
  return std::abs(sum - 321) < 0.01F && zero == 0;
}

}  // namespace

int main() {
  try {
    const auto path = std::filesystem::temp_directory_path() / ("items-" + std::to_string(getpid()) + ".hb");
    write(path);
    const bool right = serve(path);
    std::filesystem::remove(path);
    return right ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
