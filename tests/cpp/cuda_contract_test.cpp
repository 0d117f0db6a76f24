// Tables on a GPU, directed by the host and resident, against tables on the CPU and the reference.
#include <cuda_runtime.h>

#include "cuda_rig.h"
#include "reference.h"

namespace hashbag {
namespace {

constexpr Mode kOnGpu[] = {Mode::kDirected, Mode::kResident};
constexpr Algorithm kAlgorithms[] = {Algorithm::kSgd, Algorithm::kAdagrad, Algorithm::kRowwiseAdagrad,
                                     Algorithm::kAdam, Algorithm::kRowwiseAdam};
constexpr double kRounding = 2e-5;

template <typename Error, typename Body>
std::string error_of(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}
#define EXPECT_ERROR(Error, statement, words) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, words, error_of<Error>([&] { statement; }))

/// Two features read one table, one feature two tables, and one key none.
std::vector<TableConfig> mixed_tables() {
  return {{.name = "a", .dim = 16, .features = {"x", "y"}},
          {.name = "b", .dim = 5, .features = {"y"}, .pooling = Pooling::kMean},
          {.name = "c", .dim = 16, .features = {"z"}, .hash_size = 13}};
}
Input mixed_input(uint64_t seed, size_t samples = 9) {
  return Input::random({"z", "unread", "y", "x"}, samples, 6, 40 + 20 * static_cast<uint32_t>(seed), seed);
}

/// One id a bag.
Input singles(const std::vector<Id>& ids) { return {{"t"}, ids, std::vector<int64_t>(ids.size(), 1)}; }
Input run_of(Id first, size_t count) {
  std::vector<Id> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return singles(ids);
}

TEST_F(Cuda, EveryWidthAndFormatHasTheCpusBits) {
  for (const int64_t dim : {1, 2, 3, 4, 7, 8, 12, 33, 64, 128, 130, 260, 8192}) {
    for (const Format format : {Format::kFp32, Format::kBf16, Format::kFp16}) {
      for (const Mode mode : kOnGpu) {
        SCOPED_TRACE(testing::Message()
                     << "dim " << dim << ", format " << int(format) << ", mode " << int(mode));
        const std::vector<TableConfig> configs = {{.name = "t", .dim = dim, .format = format}};
        Rig gpu(mode, configs, Algorithm::kAdagrad), cpu(Mode::kCpu, configs, Algorithm::kAdagrad);
        for (uint64_t seed = 0; seed < 2; ++seed) {
          const Input input = Input::random({"t"}, dim > 1000 ? 3 : 9, 5, 12, seed);
          ASSERT_TRUE(near(gpu.pass(input, seed).values, cpu.pass(input, seed).values, 0));
          gpu.step(), cpu.step();
        }
        expect_same_tables(gpu, cpu, 0);
      }
    }
  }
}

TEST_F(Cuda, EveryOptimizerFollowsTheReference) {
  for (const Algorithm algorithm : kAlgorithms) {
    for (const size_t dim : {3, 32, 150}) {
      for (const Mode mode : kOnGpu) {
        SCOPED_TRACE(testing::Message()
                     << "rule " << int(algorithm) << ", dim " << dim << ", mode " << int(mode));
        const std::vector<TableConfig> configs = {{.name = "t", .dim = static_cast<int64_t>(dim)}};
        Rig gpu(mode, configs, algorithm), untrained(Mode::kCpu, configs, algorithm);
        Reference reference{dim};
        for (uint64_t seed = 0; seed < 3; ++seed) {
          const Input input = singles(Input::random({"t"}, 8, 4, 10, seed).ids);
          const Floats initial = untrained.pass(input, seed).values;
          const Floats gradient = Rig::gradient_of(0, initial.size(), seed);
          for (size_t i = 0; i < input.ids.size(); ++i) {
            if (!reference.rows.contains(input.ids[i])) reference.write(input.ids[i], &initial[i * dim]);
            reference.add_gradient(input.ids[i], &gradient[i * dim], 1);
          }
          gpu.pass(input, seed);
          EXPECT_NEAR(gpu.squared_norm() / reference.squared_norm(), 0.25, kRounding);
          gpu.step();
          reference.step(algorithm, gpu.settings);
        }
        Values expected;
        for (const auto& [id, row] : reference.rows)
          expected.insert(expected.end(), row.weights.begin(), row.weights.end());
        EXPECT_TRUE(near(gpu.rows(0), expected, kRounding));
      }
    }
  }
}

TEST_F(Cuda, EveryKindOfBatchReadsAndTrainsAsOnTheCpu) {
  for (const Mode mode : kOnGpu) {
    Rig gpu(mode, mixed_tables(), Algorithm::kRowwiseAdam),
        cpu(Mode::kCpu, mixed_tables(), Algorithm::kRowwiseAdam);
    for (uint64_t seed = 0; seed < 24; ++seed) {
      SCOPED_TRACE(testing::Message() << "batch " << seed << ", mode " << int(mode));
      Input input = mixed_input(seed, seed == 7 || seed == 8 ? 0 : 9);
      if (seed == 9 || seed == 11) input = Input::random(input.keys, 3, 0, 1, seed);
      input.pooled = seed % 3 != 2;
      if (seed % 3 == 1) input.weights = noise(input.ids.size(), seed);
      input.counted = seed % 2 == 0;
      input.as_offsets = seed / 2 % 2 == 0;
      input.narrow = seed / 4 % 2 == 0;
      input.borrowed = seed / 6 % 2 == 0;
      input.training = seed % 5 != 4;
      const Rig::Seen found = gpu.pass(input, seed), expected = cpu.pass(input, seed);
      ASSERT_TRUE(near(found.values, expected.values, kRounding));
      ASSERT_TRUE(near(found.weight_gradients, expected.weight_gradients, kRounding));
      gpu.step(), cpu.step();
    }
    expect_same_tables(gpu, cpu, kRounding);
  }
}

TEST_F(Cuda, GradientsAccumulateScaleAndDropAsOnTheCpu) {
  for (const Mode mode : kOnGpu) {
    Rig gpu(mode, mixed_tables(), Algorithm::kSgd), cpu(Mode::kCpu, mixed_tables(), Algorithm::kSgd);
    std::vector<double> norms;
    for (Rig* rig : {&gpu, &cpu}) {
      rig->settings.gradient_scale = 0.75;
      rig->pass(mixed_input(1), 1);
      rig->scale(0.5F);
      rig->drop(1);
      rig->unreached = 0;
      rig->store.table(2).set_frozen(true);
      Input unpooled = mixed_input(2);
      unpooled.pooled = false;
      rig->pass(unpooled, 2);
      rig->scale(3);
      norms.push_back(rig->squared_norm());
      rig->step();
      EXPECT_EQ(rig->squared_norm(), 0);
    }
    EXPECT_NEAR(norms[0] / norms[1], 1, kRounding);
    expect_same_tables(gpu, cpu, kRounding);
  }
}

TEST_F(Cuda, TablesThatAdmitAndEvictAreDirectedByTheHost) {
  const std::vector<TableConfig> configs = {{.name = "t",
                                             .dim = 12,
                                             .max_rows = 15,
                                             .format = Format::kBf16,
                                             .admit_after = 2,
                                             .evict = Evict::kLru}};
  EXPECT_ERROR(std::invalid_argument, Rig(Mode::kResident, configs, Algorithm::kAdam), "cannot be resident");
  Rig gpu(Mode::kDirected, configs, Algorithm::kAdam), cpu(Mode::kCpu, configs, Algorithm::kAdam);
  for (uint64_t seed = 0; seed < 10; ++seed) {
    for (Rig* rig : {&gpu, &cpu}) rig->pass(Input::random({"t"}, 9, 4, 40, seed), seed), rig->step();
  }
  EXPECT_GT(gpu.table(0).stats().evicted, 0);
  expect_same_tables(gpu, cpu, 0);
}

TEST_F(Cuda, OverflowShowsInItsOwnTable) {
  for (const Mode mode : kOnGpu) {
    for (const float spoiler : {0.0F, 3e38F, INFINITY, NAN}) {
      Rig gpu(mode, mixed_tables(), Algorithm::kSgd);
      gpu.pass(mixed_input(1), 1, spoiler);
      EXPECT_EQ(gpu.overflowed(0), !std::isfinite(spoiler));
      EXPECT_FALSE(gpu.overflowed(1));
      gpu.drop(0);
      EXPECT_FALSE(gpu.overflowed(0));
    }
  }
}

TEST_F(Cuda, HotRowsAreSummedRightAndWithTheSameBitsInAnyOrderOfThreads) {
  std::vector<Id> ids;
  for (const Id count : {1, 63, 64, 65, 127, 128, 200, 4096, 8192 + 70}) ids.insert(ids.end(), count, count);
  std::ranges::shuffle(ids, std::mt19937_64(ids.size()));
  const std::vector<TableConfig> configs = {{.name = "t", .dim = 6, .init_min = 0, .init_max = 0}};
  const Floats gradient = Rig::gradient_of(0, ids.size() * 6, 1);
  Reference reference{6};
  for (size_t i = 0; i < ids.size(); ++i) reference.add_gradient(ids[i], &gradient[i * 6], -0.05);
  Values expected;
  for (const auto& [id, sum] : reference.gradients) expected.insert(expected.end(), sum.begin(), sum.end());

  Floats first;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    shuffle(seed);
    Rig gpu(seed == 0 ? Mode::kDirected : Mode::kResident, configs, Algorithm::kSgd);
    gpu.pass(singles(ids), 1);
    gpu.step();
    if (seed == 0) first = gpu.rows(0);
    EXPECT_TRUE(near(gpu.rows(0), expected, kRounding));
    EXPECT_TRUE(near(gpu.rows(0), first, 0));
  }
}

TEST_F(Cuda, TrainingHasTheSameBitsInAnyOrderOfThreads) {
  std::vector<Floats> results(3);
  for (uint64_t order = 0; order < results.size(); ++order) {
    shuffle(order + 10);
    Rig gpu(Mode::kResident, mixed_tables(), Algorithm::kRowwiseAdagrad);
    for (uint64_t seed = 5; seed < 8; ++seed) {
      gpu.pass(mixed_input(seed, 60), seed);
      gpu.scale(static_cast<float>(10 / std::sqrt(gpu.squared_norm())));
      gpu.step();
    }
    for (size_t t = 0; t < 3; ++t) std::ranges::copy(gpu.rows(t), std::back_inserter(results[order]));
    EXPECT_TRUE(near(results[order], results[0], 0));
  }
}

TEST_F(Cuda, RowsWithGapsAndAtOddAddressesAreReachedAndNothingElse) {
  const std::shared_ptr<Device> device = cuda::device(0);
  const auto run = [](Device* on, Format format) {
    constexpr uint32_t kDim = 9;
    const std::vector<Row> rows = {3, 1, 2};
    const std::vector<Id> ids = {30, 10, 20};
    const std::vector<uint32_t> offsets = {0, 1, 1, 3};
    const InitialValues initial{5, -1, 1};
    Placed table(on, Floats(4 * 11 + 1)), out(on, Floats(3 * 13 + 1, 7));
    const MatrixView view{table.data() + 1, kDim, format, 11};
    const BagRange range{.table = view.data,
                         .format = format,
                         .pitch = 11,
                         .dim = kDim,
                         .bags = {offsets.data()},
                         .first_bag = 1,
                         .end_bag = 3,
                         .rows = rows.data()};
    on ? on->initialize(initial, ids.data(), rows.data(), 3, view)
       : kernels().initialize(initial, ids.data(), rows.data(), 3, view);
    Floats moved(kDim);
    get_rows(on, view, {&rows[0], 1}, reinterpret_cast<std::byte*>(moved.data()));
    put_rows(on, view, {&rows[1], 1}, reinterpret_cast<std::byte*>(moved.data()));
    put_rows(on, view, {&rows[0], 1}, nullptr);
    on ? on->pool(range, out.data() + 1, 13) : kernels().pool(range, out.data() + 1, 13);
    Floats all = table.get();
    std::ranges::copy(out.get(), std::back_inserter(all));
    return all;
  };
  for (const Format format : {Format::kFp32, Format::kBf16})
    EXPECT_TRUE(near(run(device.get(), format), run(nullptr, format), 0));
}

TEST_F(Cuda, ArraysLargerThanTheStagingRingArriveWhole) {
  std::vector<uint64_t> values(5'000'003);
  std::iota(values.begin(), values.end(), 1);
  EXPECT_TRUE(Placed(cuda::device(0).get(), values).get() == values);
}

TEST_F(Cuda, TheHostAndTheDeviceSeeEachOthersChanges) {
  const std::vector<TableConfig> configs = {{.name = "t", .dim = 4}};
  Rig gpu(Mode::kResident, configs, Algorithm::kAdam), cpu(Mode::kCpu, configs, Algorithm::kAdam);
  std::vector<std::vector<Id>> changed;
  for (Rig* rig : {&gpu, &cpu}) {
    const auto train = [&](const Input& input) { rig->pass(input, 1), rig->step(); };
    train(singles({0, INT64_MIN, -1, INT64_MAX}));
    rig->table(0).reset(3, 10);
    train(run_of(0, 30));
    train(run_of(20, 900));
    rig->table(0).erase(run_of(10, 25).ids);
    rig->table(0).write(std::vector<Id>{5, -5}, noise(8, 1).data());
    train(run_of(30, 10));
    rig->table(0).mark_saved(1);
    rig->pass(singles({1, 2, INT64_MIN}), 2);
    rig->table(0).erase(std::vector<Id>{2, 3});  // between a backward pass and its step
    train(run_of(910, 50));

    std::vector<Id>& ids = changed.emplace_back(1000);
    Floats rows(4000);
    ids.resize(Transfer::export_rows(rig->table(0), 0, true, {ids, reinterpret_cast<std::byte*>(rows.data())})
                   .count);
    std::ranges::sort(ids);
  }
  EXPECT_EQ(changed[0].size(), 53);
  EXPECT_TRUE(changed[0] == changed[1]);
  expect_same_tables(gpu, cpu, kRounding);
}

TEST_F(Cuda, AnUnsoundBatchRaisesOnceAndChangesNothing) {
  struct Case {
    std::vector<int64_t> lengths;
    bool as_offsets;
    const char* words;
  };
  for (const Case& bad :
       std::vector<Case>{{{1, 1, 1, 2}, false, "add up to 5, but there are 4 ids"},
                         {{1, 1, 0, 1}, true, "add up to 3, but there are 4 ids"},
                         {{1, 3, 1, -1}, false, "\"t\": sample 1 has a negative"},
                         {{int64_t{1} << 32, 1, 1, 2}, false, "\"u\": sample 0 has a negative"},
                         {{1, 3, -1, 1}, true, "\"t\": offsets fall"}}) {
    Rig gpu(Mode::kResident, {{.name = "t", .dim = 4, .reserve = 100}}, Algorithm::kSgd);
    gpu.reads_back = false;
    const Input input{.keys = {"u", "t"},
                      .ids = {1, 2, 3, 4},
                      .lengths = bad.lengths,
                      .as_offsets = bad.as_offsets,
                      .counted = false};
    EXPECT_ERROR(std::invalid_argument, (gpu.pass(input, 1), gpu.step(), gpu.resident->check()), bad.words);
    gpu.step();
    EXPECT_EQ(gpu.table(0).size() + gpu.table(0).steps(), 0);
    gpu.pass(run_of(0, 3), 1), gpu.step();
    EXPECT_EQ(gpu.table(0).size(), 3);
  }
}

TEST_F(Cuda, WrongCountsOfIdsAreRefusedAndReadAsZeros) {
  Rig gpu(Mode::kResident, {{.name = "t", .dim = 16}}, Algorithm::kSgd);
  Placed ids(gpu.device.get(), std::vector<Id>{1, 2, 3}),
      lengths(gpu.device.get(), std::vector<int64_t>{2, 1});
  const auto lookup = [&](const std::vector<int64_t>& counts) {
    return cuda::ResidentLookup(gpu.store.tables(), gpu.store.wire({"u", "t"}), {ids.span(), lengths.span()},
                                {.pooled = false, .training = true}, counts);
  };
  EXPECT_ERROR(std::invalid_argument, lookup({1, 1}), "add up to the 3 ids");
  EXPECT_ERROR(std::invalid_argument, lookup({4, -1}), "add up to the 3 ids");
  cuda::ResidentLookup wrong = lookup({1, 2});
  Placed out(gpu.device.get(), Floats(wrong.floats(), NAN));
  gpu.resident->run(wrong, out.data());
  EXPECT_TRUE(near(out.get(), Floats(32), 0));
  EXPECT_ERROR(std::invalid_argument, gpu.pass(run_of(0, 1), 1),
               "\"u\": lengths add up to 2, but it is said to have 1");
}

TEST_F(Cuda, AFullTableCancelsTheStepOfAllTables) {
  const std::vector<TableConfig> configs = {{.name = "open", .dim = 4, .features = {"t"}},
                                            {.name = "t", .dim = 4, .max_rows = 10}};
  Rig gpu(Mode::kResident, configs, Algorithm::kAdagrad), cpu(Mode::kCpu, configs, Algorithm::kAdagrad);
  for (Rig* rig : {&gpu, &cpu}) rig->pass(run_of(0, 8), 1), rig->step();
  gpu.pass(run_of(5, 6), 2);
  EXPECT_ERROR(TableFullError, (gpu.step(), gpu.resident->check()), "table \"t\"");
  for (Rig* rig : {&gpu, &cpu}) rig->pass(run_of(5, 5), 3), rig->step();
  expect_same_tables(gpu, cpu, 0);
}

TEST_F(Cuda, ATableGrowsPastItsReserve) {
  const std::vector<TableConfig> configs = {{.name = "t", .dim = 4, .reserve = 5}};
  Rig gpu(Mode::kResident, configs, Algorithm::kAdagrad), cpu(Mode::kCpu, configs, Algorithm::kAdagrad);
  for (Id first = 0; first < 600; first += 30) {
    for (Rig* rig : {&gpu, &cpu}) rig->pass(run_of(first, 40), 1), rig->step();
  }
  expect_same_tables(gpu, cpu, 0);
}

TEST_F(Cuda, ReplaysOfACapturedStepTrainAsStepsDo) {
  const std::vector<TableConfig> configs = {{.name = "t", .dim = 8, .reserve = 200}};
  Rig gpu(Mode::kResident, configs, Algorithm::kAdam), cpu(Mode::kCpu, configs, Algorithm::kAdam);
  cudaStream_t stream{};
  ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  cuda::set_stream(0, stream);
  for (Rig* rig : {&gpu, &cpu}) rig->pass(run_of(0, 20), 0), rig->step();

  Placed ids(gpu.device.get(), run_of(0, 20).ids), lengths(gpu.device.get(), run_of(0, 20).lengths);
  Placed out(gpu.device.get(), Floats(160)), gradient(gpu.device.get(), Floats(160));
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  {
    cuda::ResidentLookup lookup(gpu.store.tables(), gpu.store.wire({"t"}), {ids.span(), lengths.span()},
                                {true, true, true});
    gpu.resident->run(lookup, out.data());
    gpu.resident->backward(lookup, lookup.split({gradient.data(), 8}));
    EXPECT_ERROR(std::runtime_error, gpu.squared_norm(), "cannot be captured");
    gpu.step();
  }
  cudaGraph_t graph{};
  cudaGraphExec_t runnable{};
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&runnable, graph, 0), cudaSuccess);

  for (uint64_t seed = 1; seed < 6; ++seed) {
    if (seed == 4) {  // moves the matrices and the index
      for (Rig* rig : {&gpu, &cpu}) rig->table(0).write(run_of(1000, 400).ids, noise(3200, 1).data());
      gpu.store.table(0).weights().reserve(1000);
      gpu.resident->push();
    }
    const Input input = run_of(7 * static_cast<Id>(seed), 20);
    ids.set(input.ids);
    gradient.set(Rig::gradient_of(0, 160, seed));
    ASSERT_EQ(cudaGraphLaunch(runnable, stream), cudaSuccess);
    EXPECT_TRUE(near(out.get(), cpu.pass(input, seed).values, kRounding));
    cpu.step();
  }
  EXPECT_EQ(gpu.resident->last_step(gpu.optimizer), 6);
  expect_same_tables(gpu, cpu, kRounding);
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
  cuda::set_stream(0, nullptr);
}

TEST_F(Cuda, AGpuThatIsNotThereIsNamed) {
  EXPECT_EQ(cuda::device(0), cuda::device(0));
  EXPECT_ERROR(std::runtime_error, cuda::device(cuda::device_count()), "cannot be used: the machine has");
}

#ifdef HASHBAG_EMULATED

TEST_F(Cuda, StepsWithReservedRoomNeverWaitAndTheirWorkDoesNotGrowWithTheTables) {
  std::vector<uint64_t> launches;
  for (const size_t tables : {1, 12}) {
    std::vector<TableConfig> configs;
    configs.reserve(tables);
    std::vector<std::string> keys;
    for (size_t t = 0; t < tables; ++t)
      configs.push_back({.name = keys.emplace_back(std::to_string(t)), .dim = 8, .reserve = 50});
    Rig gpu(Mode::kResident, configs, Algorithm::kAdam);
    gpu.reads_back = false;
    Input input = Input::random(keys, 60, 4, 50, 1);
    input.counted = false;
    gpu.pass(input, 0), gpu.step();
    gpu.resident->check();
    const emulator::Counts before = emulator::counts();
    for (uint64_t seed = 1; seed < 9; ++seed) gpu.pass(input, seed), gpu.step();
    EXPECT_EQ(emulator::counts().waits, before.waits);
    launches.push_back(emulator::counts().launches - before.launches);
    EXPECT_EQ(gpu.table(0).steps(), 9);
    gpu.resident->check();
    const size_t held = emulator::counts().bytes_held;
    gpu.pass(input, 9), gpu.step();
    gpu.resident->check();
    EXPECT_EQ(emulator::counts().bytes_held, held);
  }
  EXPECT_EQ(launches[0], launches[1]);
}

TEST_F(Cuda, AGrowingTableWaitsOnlyWhenItCouldBeFull) {
  Rig gpu(Mode::kResident, {{.name = "t", .dim = 4}}, Algorithm::kSgd);
  gpu.reads_back = false;
  int waited = 0;
  for (Id step = 0; step < 60; ++step) {
    const uint64_t before = emulator::counts().waits;
    gpu.pass(run_of(10 * step, 10), 1), gpu.step();
    waited += emulator::counts().waits > before ? 1 : 0;
  }
  EXPECT_LE(waited, 10);
  EXPECT_EQ(gpu.table(0).size(), 600);
}

TEST_F(Cuda, AHostThatRunsFarPastALowReserveIsToldAndThenTheTableGrows) {
  Rig gpu(Mode::kResident, {{.name = "t", .dim = 4, .reserve = 10}}, Algorithm::kSgd);
  gpu.reads_back = false;
  const auto train = [&] {
    for (Id step = 0; step < 8; ++step) gpu.pass(run_of(10 * step, 10), 1), gpu.step();
    gpu.resident->check();
  };
  EXPECT_ERROR(TableFullError, train(), "Raise num_embeddings");
  train();
  EXPECT_EQ(gpu.table(0).size(), 80);
}

TEST_F(Cuda, AStepThatRunsOutOfMemoryKeepsItsGradient) {
  Rig gpu(Mode::kResident, mixed_tables(), Algorithm::kAdam),
      cpu(Mode::kCpu, mixed_tables(), Algorithm::kAdam);
  gpu.pass(mixed_input(1), 1), cpu.pass(mixed_input(1), 1);
  emulator::defer(false);
  int failures = 0;
  for (size_t limit = emulator::counts().bytes_held; gpu.resident->has_gradient(0); limit += 4000) {
    emulator::limit_memory(limit);
    gpu.steps = 0;
    failures += error_of<std::bad_alloc>([&] { gpu.step(); }) == "the GPU is out of memory" ? 1 : 0;
  }
  emulator::limit_memory(SIZE_MAX);
  EXPECT_GT(failures, 5);
  cpu.step();
  expect_same_tables(gpu, cpu, kRounding);
}

TEST_F(Cuda, ATableWithinItsReserveTrainsOnWhenThereIsNoMemoryToGrowAhead) {
  const std::vector<TableConfig> configs = {{.name = "t", .dim = 512, .reserve = 20}};
  Rig gpu(Mode::kResident, configs, Algorithm::kAdam), cpu(Mode::kCpu, configs, Algorithm::kAdam);
  emulator::defer(false);
  emulator::limit_memory(emulator::counts().bytes_held + 400'000);  // for larger weights, but not their state
  for (uint64_t seed = 0; seed < 3; ++seed) {
    for (Rig* rig : {&gpu, &cpu}) rig->pass(run_of(0, 20), seed), rig->step();
  }
  EXPECT_GT(gpu.table(0).weights().capacity(), gpu.optimizer.state(0).capacity());
  emulator::limit_memory(SIZE_MAX);
  expect_same_tables(gpu, cpu, 0);
}

TEST_F(Cuda, AFailureThatCannotThrowSticksToItsGpuAndTheCurrentDeviceStays) {
  const std::shared_ptr<Device> second = cuda::device(1);
  Placed table(second.get(), Floats(8));
  const Row row = 1;
  emulator::limit_memory(0);
  second->put({table.data(), 4, Format::kFp32, 4}, {&row, 1}, nullptr);
  emulator::limit_memory(SIZE_MAX);
  EXPECT_ERROR(std::runtime_error, table.get(), "GPU 1 failed in an earlier call: the GPU is out of memory");
  int current = -1;
  cudaGetDevice(&current);
  EXPECT_EQ(current, 0);
  EXPECT_EQ(cuda::why_unusable(0), "");
}

#endif

}  // namespace
}  // namespace hashbag
