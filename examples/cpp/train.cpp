// Trains a table, without Python or torch, until two bags of raw ids pool to their targets.
#include <hashbag/hashbag.h>

#include <iostream>
#include <vector>

namespace {

bool train() {
  hashbag::Store store({{.name = "item", .dim = 4}}, /*seed=*/0);
  hashbag::Optimizer optimizer(store, hashbag::Algorithm::kRowwiseAdagrad, /*tables=*/{0});
  const hashbag::Wiring wiring = store.wire({"item"});
  const hashbag::Hyperparameters settings{.lr = 0.5};

  const std::vector<hashbag::Id> ids = {7, -1, INT64_MAX};
  const std::vector<int32_t> lengths = {2, 1};
  const std::vector<float> targets = {1, 2, 3, 4, -1, -2, -3, -4};

  float loss = 0;
  for (int step = 0; step < 200; ++step) {
    const auto lookup =
        store.lookup(wiring, {ids, std::span(lengths)}, {.training = true, .for_backward = true});
    const hashbag::Scratch<float> pooled = lookup->take_values();

    loss = 0;
    std::vector<float> gradient(targets.size());
    for (size_t i = 0; i < targets.size(); ++i) {
      gradient[i] = pooled[i] - targets[i];
      loss += gradient[i] * gradient[i] / 2;
    }
    store.backward(lookup, lookup->split({gradient.data(), lookup->width()}));
    optimizer.step({&settings, 1});
  }
  std::cout << store.table(0).size() << " rows, loss " << loss << '\n';
  return loss < 1e-3F;
}

}  // namespace

int main() {
  try {
    return train() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
