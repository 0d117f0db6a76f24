"""Batches large enough to be split over threads, and tables large enough to overflow 32 bits."""

from pathlib import Path

import pytest
import torch

import hashbag as hb
from tests.comparison import Comparison, build
from tests.oracle import Rule, Spec
from tests.support import OPTIMIZERS, assert_same, batch, ids, one_table, randn, snapshot

COUNT = 120_000
SHAPES = ["distinct", "uniform", "skewed", "all equal", "high bits only", "one bag"]


def large_lookup(shape, seed, keys=1):
    generator = torch.Generator().manual_seed(seed)
    uniform = torch.rand(COUNT, generator=generator, dtype=torch.float64)
    values = {
        "distinct": torch.randperm(COUNT, generator=generator) + seed * COUNT // 2,
        "skewed": (1e6**uniform).long() * -7919,
        "all equal": torch.full((COUNT,), -1),
        "high bits only": (uniform * 30_000).long() << 48,
    }.get(shape, (uniform * 50_000).long())
    bags = keys if shape == "one bag" else 6_000 * keys
    return values, torch.bincount(torch.randint(bags, (COUNT,), generator=generator), minlength=bags)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_large_batch_on_one_table_trains_as_the_oracle_does(simd, set_threads, shape):
    set_threads(2)
    lookups = [large_lookup(shape, seed) for seed in range(2)]
    universe = torch.cat([values for values, _ in lookups])
    # An fp32 sum of 120,000 terms keeps fewer digits.
    tolerance = 3e-3 if shape in ("all equal", "one bag") else 2e-5
    both = Comparison([Spec("a", 3, ("a",))], Rule("SGD", lr=0.1), universe, tolerance=tolerance)
    for values, lengths in lookups:
        both.lookup(["a"], values, lengths)
        both.step()


MIXED = [
    Spec("shared", 8, ("a", "b"), "mean"),
    Spec("hashed", 3, ("b",), hash_size=10_007),
    Spec("tiny", 17, ("c",), hash_size=3),
]


@pytest.mark.parametrize("kind", ["pooled", "weighted", "unpooled"])
@pytest.mark.parametrize("optimizer", ["RowwiseAdagrad", "Adam"])
def test_accumulated_batches_of_different_sizes_train_as_the_oracle_does(set_threads, optimizer, kind):
    set_threads(2)
    lookups = [large_lookup("skewed", seed, keys=3) for seed in range(2)]
    small = (lookups[0][0][:12], torch.full((6,), 2))
    both = Comparison(MIXED, Rule(optimizer, lr=0.1), torch.cat([v for v, _ in lookups]), kind, 1e-4)
    for step in ([lookups[0], small, lookups[1]], [small, lookups[1]]):
        for values, lengths in step:
            both.lookup(["a", "b", "c"], values, lengths)
        both.step()


def trace(specs, optimizer, kind, shape):
    """Every output and gradient of two steps, the second of them accumulated, then the final state."""
    tables, sparse = build(specs, Rule(optimizer, lr=0.1), kind)
    keys = sorted({feature for spec in specs for feature in spec.features})
    seen = []
    for seed in range(3):
        values, lengths = large_lookup(shape, seed, len(keys))
        weights = randn(COUNT, seed=seed).requires_grad_() if kind == "weighted" else None
        result = tables(hb.KeyedJaggedTensor(keys, values, weights, lengths))
        outputs = [part.values() for part in (result.values() if kind == "sequence" else [result])]
        torch.autograd.backward(outputs, [randn(*output.shape, seed=seed) for output in outputs])
        seen += [[output.detach() for output in outputs], None if weights is None else weights.grad]
        if seed != 1:
            seen.append(hb.optim.clip_grad_norm_(tables, 100.0))
            sparse.step()
    return seen + snapshot(tables, sparse)


@pytest.mark.parametrize(
    ("specs", "optimizer", "kind", "shape"),
    [([Spec("a", 5, ("a",))], "RowwiseAdagrad", "pooled", shape) for shape in SHAPES]
    + [(MIXED, optimizer, "pooled", "skewed") for optimizer in OPTIMIZERS]
    + [(MIXED, "SGD", kind, "uniform") for kind in ("weighted", "sequence")],
)
def test_the_thread_count_changes_no_bit(set_threads, specs, optimizer, kind, shape):
    set_threads(1)
    expected = trace(specs, optimizer, kind, shape)
    for threads in (2, 5):
        set_threads(threads)
        assert_same(trace(specs, optimizer, kind, shape), expected)


def test_the_thread_count_may_change_between_backward_and_step(set_threads):
    def run(*threads):
        tables, sparse = build([Spec("a", 5, ("a",))], Rule("Adagrad", lr=0.1))
        for seed in range(2):
            set_threads(threads[seed])
            values, lengths = large_lookup("skewed", seed)
            tables(hb.KeyedJaggedTensor(["a"], values, lengths=lengths)).values().backward(randn(6_000, 5))
        set_threads(threads[2])
        sparse.step()
        return snapshot(tables, sparse)

    assert_same(run(5, 1, 2), run(1, 1, 1))


def test_a_table_keeps_every_row_through_growth_and_erasure():
    table = one_table(dim=1).table("a")
    everyone = torch.randperm(400_000, generator=torch.Generator().manual_seed(0))
    for chunk in everyone.split(30_000):
        table.write(chunk * 1_000_003, chunk[:, None] + 1.0)
        table.erase(chunk[chunk % 3 == 0] * 1_000_003)
    kept = everyone % 3 != 0
    assert_same(table.ids(), everyone[kept].sort().values * 1_000_003)
    assert_same(table.read(everyone * 1_000_003)[:, 0], (everyone + 1.0) * kept)


def test_a_thousand_tables_keep_their_rows_apart():
    names = [f"t{index}" for index in range(1000)]
    tables, sparse = build([Spec(name, 2, (name,)) for name in names], Rule("SGD", lr=1.0))
    features = batch(**{name: [[7]] for name in names})
    before, gradient = tables(features).values(), randn(1, 2000)
    before.backward(gradient)
    sparse.step()
    assert_same(tables.eval()(features).values(), before.detach() - gradient)


def free_bytes():
    meminfo, group = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
    if not meminfo.exists():
        return 0
    free = int(meminfo.read_text().split("MemAvailable:")[1].split()[0]) * 1024
    limit = group / "memory.max"
    if limit.exists() and limit.read_text().strip() != "max":
        used = int((group / "memory.stat").read_text().split("anon ")[1].split()[0])
        free = min(free, int(limit.read_text()) - used)
    return free


@pytest.mark.parametrize(
    ("rows", "hashed", "gigabytes"),
    [pytest.param(2**17 + 2, False, 8, id="4 GiB"), pytest.param(2**18 + 2, True, 12, id="2**31 numbers")],
)
def test_the_last_row_of_a_huge_table_is_right(rows, hashed, gigabytes):
    if free_bytes() < gigabytes * 10**9:
        pytest.skip(f"needs {gigabytes} GB of free memory")
    tables = one_table(dim=8192, hash_size=rows if hashed else None)
    table, sparse = tables.table("a"), hb.optim.SGD(tables, lr=1.0)
    if not hashed:
        filler = torch.ones(1024, 8192)
        for chunk in torch.arange(rows - 2).split(1024):
            table.write(chunk, filler[: len(chunk)])
    # An offset that wrapped round would land on the first two rows.
    ends, written = ids(0, 1, rows - 2, rows - 1), randn(4, 8192)
    table.write(ends, written)
    pooled = tables(batch(a=[[rows - 1]])).values()
    assert_same(pooled.detach(), written[3:])
    pooled.sum().backward()
    sparse.step()
    written[3] -= 1
    assert len(table) == rows
    assert_same(table.read(ends), written)
