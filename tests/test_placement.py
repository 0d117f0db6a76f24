"""Tables in files and NUMA nodes, with and without a cache, learn what tables on the heap do."""

import copy
import errno
import gc
import os
import pickle
import re
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch

import hashbag as hb
from tests.population import POLICIES
from tests.support import (
    assert_same,
    backward,
    make_optimizer,
    one_table,
    randn,
    random_batch,
    snapshot,
    train,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these placements need Linux")


@pytest.fixture(params=["file", "numa"])
def slow(request, tmp_path):
    if request.param == "file":
        return f"file:{tmp_path}/tables"
    try:
        one_table(placement="numa:0")
    except (ValueError, OSError) as error:
        pytest.skip(str(error))
    return "numa:0"


def collection(placement=None, cache_bytes=None, **extra):
    """Two sizes of row, a table that stays on the heap, and one without an index."""
    configs = [
        hb.EmbeddingBagConfig(
            name="a", embedding_dim=70, feature_names=["a", "e"], placement=placement, **extra
        ),
        hb.EmbeddingBagConfig(
            name="b", embedding_dim=5, pooling="mean", placement=placement, dtype=torch.bfloat16
        ),
        hb.EmbeddingBagConfig(name="c", embedding_dim=3),
        hb.EmbeddingBagConfig(name="d", embedding_dim=70, hash_size=300, placement=placement),
    ]
    return hb.EmbeddingBagCollection(configs, cache_bytes=cache_bytes)


def batches(count, first=0, samples=6, vocabulary=400):
    return [random_batch(seed, "abcde", samples, vocabulary) for seed in range(first, first + count)]


def singles(ids):
    return hb.KeyedJaggedTensor(["a"], ids, lengths=torch.ones(len(ids), dtype=torch.int64))


def cached_table(placement, cache_bytes, **config):
    configs = [hb.EmbeddingBagConfig(name="a", embedding_dim=16, placement=placement, **config)]
    return hb.EmbeddingBagCollection(configs, cache_bytes=cache_bytes)


def eventful_run(tables, name, loop=lambda _, items: items):
    """Everything that was seen on the way, with every kind of access between steps."""
    optimizer, seen = make_optimizer(name, tables, lr=0.01), []
    for step, features in enumerate(loop(tables, batches(45))):
        seen.append(tables.unpooled(features)["a"].values().detach())
        backward(tables, features)
        seen.append(hb.optim.clip_grad_norm_(tables, 50))
        optimizer.step()
        ids = features["a"].values()
        match step % 9:
            case 1:
                seen += [tables.table(table).read(ids) for table in "abd"]
            case 2:
                tables.table("a").write(ids, randn(len(ids), 70))
            case 3:
                tables.table("a").erase(ids[:3])
                tables.table("d").erase(features["d"].values())
            case 4:
                seen.append(saved := snapshot(tables, optimizer))
            case 6:
                seen.append(tables.eval()(features).values())
                tables.train()
        if step == 30:
            for owner, state in zip((tables, optimizer), saved, strict=True):
                owner.load_state_dict(state)
    return [seen, snapshot(tables, optimizer, copy.deepcopy(tables), pickle.loads(pickle.dumps(tables)))]


@pytest.mark.parametrize("cache_bytes", [None, 60_000, 10**9], ids=["no cache", "tiny cache", "roomy cache"])
@pytest.mark.parametrize("name", ["SGD", "RowwiseAdagrad", "Adam"])
def test_every_operation_gives_the_bits_of_tables_on_the_heap(slow, cache_bytes, name):
    assert_same(eventful_run(collection(slow, cache_bytes), name), eventful_run(collection(), name))


@pytest.mark.parametrize("policy", [{}, POLICIES[1], POLICIES[-1]], ids=["plain", "lru", "admission and lfu"])
def test_a_tiny_cache_under_prefetch_gives_the_plain_run(tmp_path, policy, set_threads):
    set_threads(1)
    tables = collection(f"file:{tmp_path}", 25_000, **policy)
    assert_same(
        eventful_run(tables, "RowwiseAdagrad", hb.prefetch),
        eventful_run(collection(**policy), "RowwiseAdagrad"),
    )
    assert hb.stats(tables)["prefetched_lookups"] > 0
    assert 0 < sum(tables.table(name).stats()["cache_bytes"] for name in "abcd") <= 25_000


def test_large_batches_on_many_threads_pass_through_the_cache(tmp_path, set_threads):
    set_threads(3)
    results = []
    for tables in (collection(f"file:{tmp_path}", 7_000_000), collection()):
        optimizer = hb.optim.RowwiseAdagrad(tables)
        train(tables, optimizer, *batches(6, samples=5000, vocabulary=60_000))
        results.append(snapshot(tables, optimizer))
    assert_same(*results)


def test_weights_get_their_gradient_after_their_rows_have_left_the_cache(tmp_path):
    def gradient(**options):
        config = hb.EmbeddingBagConfig(
            name="a", embedding_dim=16, hash_size=999, placement=f"file:{tmp_path}"
        )
        tables = hb.EmbeddingBagCollection([config], is_weighted=True, **options).requires_grad_(False)
        weights = torch.ones(10, requires_grad=True)
        first, *_ = (
            tables(hb.KeyedJaggedTensor(["a"], ids, weights, lengths=torch.tensor([10]))).values()
            for ids in torch.arange(50).split(10)
        )
        first.square().sum().backward()
        return weights.grad

    assert_same(gradient(cache_bytes=1000), gradient())


def test_a_cached_row_that_is_updated_saved_and_updated_again_loads_as_saved(tmp_path):
    tables = collection(f"file:{tmp_path}", 60_000)
    optimizer = hb.optim.Adam(tables, lr=0.1)
    for incremental in (False, True):
        train(tables, optimizer, *batches(3))
        hb.save(tmp_path / "saved", tables, optimizer, incremental)
    saved = snapshot(tables, optimizer)
    train(tables, optimizer, *batches(3))
    hb.load(tmp_path / "saved", tables, optimizer)
    assert_same(snapshot(tables, optimizer), saved)
    elsewhere = collection()
    twin = hb.optim.Adam(elsewhere)
    hb.load(tmp_path / "saved", elsewhere, twin)
    for pair in ((tables, optimizer), (elsewhere, twin)):
        train(*pair, *batches(3, 5))
    assert_same(snapshot(tables, optimizer), snapshot(elsewhere, twin))


def test_a_batch_too_large_for_the_cache_names_the_least_size_that_takes_it(tmp_path):
    def trained(cache_bytes):
        tables = collection(f"file:{tmp_path}", cache_bytes)
        optimizer = hb.optim.Adam(tables)
        for _ in range(2):
            train(tables, optimizer, *batches(1))
        return tables

    needed = 100
    for _ in range(2):  # first the lookup's size, and then that of the step with its new rows
        with pytest.raises(ValueError, match=f"cache_bytes is {needed}, but") as error:
            trained(needed)
        needed = int(re.search(r"need (\d+) bytes", str(error.value))[1])
    assert len(trained(needed).table("a")) > 0
    with pytest.raises(ValueError, match=f"need {needed} bytes"):
        trained(needed - 1)


def test_a_step_too_large_for_the_cache_changes_nothing(tmp_path):
    tables = cached_table(f"file:{tmp_path}", 2000)
    optimizer = hb.optim.SGD(tables, lr=0.1)
    train(tables, optimizer, singles(torch.arange(20)))
    before = snapshot(tables)
    for ids in torch.arange(40).split(20):
        backward(tables, singles(ids))
    with pytest.raises(ValueError, match="40 rows of this step"):
        optimizer.step()
    assert_same(snapshot(tables), before)


def test_hot_rows_stay_while_cold_ones_pass_through(tmp_path):
    tables = cached_table(f"file:{tmp_path}", 76 * 400, hash_size=100_000).eval()
    assert tables.table("a").stats()["cache_hit_rate"] is None
    for step in range(50):
        tables(singles(torch.cat([torch.arange(step % 2, 150, 2), torch.arange(25) + 1000 + 25 * step])))
    assert tables.table("a").stats()["cache_misses"] == 150 + 50 * 25
    assert hb.stats(tables)["cache_hit_rate"] == pytest.approx(1 - 1400 / 5000)


def test_a_forked_child_can_neither_use_the_files_nor_harm_them(tmp_path):
    tables = collection(f"file:{tmp_path}", 60_000)
    train(tables, hb.optim.SGD(tables), *batches(3))
    if (child := os.fork()) == 0:
        try:
            tables.table("a").read([1])
        except RuntimeError as error:
            os._exit(7 if "forked process" in str(error) else 1)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_the_state_of_an_optimizer_that_is_gone_takes_no_room(tmp_path):
    tables = cached_table(f"file:{tmp_path}", 10_000, hash_size=1000)
    train(tables, hb.optim.Adam(tables), singles(torch.arange(10)))
    gc.collect()
    assert_same(tables.eval()(singles(torch.arange(120))).values(), tables.table("a").read(torch.arange(120)))


def mappings(folder):
    spans = [
        line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]
    return sum(int(end, 16) - int(start, 16) for start, end in (span.split("-") for span in spans))


def test_rows_and_state_lie_in_the_folder_and_leave_nothing_there(tmp_path):
    (tmp_path / "a").write_text("the user's")
    tables = one_table(256, placement=f"file:{tmp_path}")
    optimizer = hb.optim.Adam(tables)
    train(tables, optimizer, singles(torch.arange(1000)))
    assert mappings(tmp_path) >= 3 * 1000 * 1024
    del tables, optimizer
    gc.collect()
    assert mappings(tmp_path) == 0
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "the user's"}


@pytest.mark.parametrize("slow", ["numa"], indirect=True)
def test_rows_are_bound_to_their_node(slow):
    def bound():
        return Path("/proc/self/numa_maps").read_text().count(" bind:0")

    before, tables = bound(), one_table(256, placement=slow, hash_size=1000)
    assert (bound(), len(tables.table("a"))) == (before + 1, 1000)


def test_a_file_that_cannot_grow_is_an_error_that_changes_nothing(tmp_path):
    tables = one_table(256, placement=f"file:{tmp_path}")
    optimizer = hb.optim.Adam(tables)
    train(tables, optimizer, singles(torch.arange(100)))
    before, limits = snapshot(tables, optimizer), resource.getrlimit(resource.RLIMIT_FSIZE)
    backward(tables, singles(torch.arange(3000)))
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot grow a table's file in {tmp_path}") as error:
            optimizer.step()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert_same(snapshot(tables, optimizer), before)
    optimizer.step()
    assert len(tables.table("a")) == 3000


@pytest.mark.parametrize(
    ("placement", "error", "message"),
    [
        ("numa:999", ValueError, "no NUMA node 999"),
        ("numa:-1", ValueError, "placement must be"),
        ("file:", ValueError, "placement must be"),
        ("ssd", ValueError, "placement must be"),
        (f"file:{os.devnull}/below", OSError, "cannot make the folder"),
    ],
)
def test_a_bad_placement_is_refused_at_once(placement, error, message):
    with pytest.raises(error, match=f'table "a": .*{message}'):
        one_table(placement=placement)


@pytest.mark.parametrize(("cache_bytes", "error"), [(-1, ValueError), (1e9, TypeError), ("1GB", TypeError)])
def test_a_bad_budget_is_refused(cache_bytes, error):
    with pytest.raises(error, match="cache_bytes"):
        cached_table(None, cache_bytes)
