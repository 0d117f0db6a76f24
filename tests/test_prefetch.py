"""`hb.prefetch` on one process: the user's own batches, in order, and the plain loop's bits."""

import gc
import itertools
import os
import threading
import weakref
from collections import OrderedDict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

import hashbag as hb
from tests.support import (
    OPTIMIZERS,
    Model,
    assert_same,
    make_optimizer,
    one_table,
    randn,
    random_batch,
    snapshot,
)

DEADLINE = 30  # seconds; only a hang comes near it

Pair = namedtuple("Pair", ["features", "labels"])


@dataclass(frozen=True)
class Record:
    features: object
    labels: torch.Tensor
    source: str = "file"
    derived: int = field(init=False, default=0)


@pytest.fixture(autouse=True)
def spare_core(set_threads):
    set_threads(1)


def batches(count, first=0):
    return [random_batch(seed, samples=5 + seed % 3) for seed in range(first, first + count)]


def parts(features):
    return [features.keys(), features.values().clone(), features.lengths().clone()]


def plain(model, loader):
    return loader


def run(loop, loader, body=lambda model, index, batch: model(batch), optimizer="Adam"):
    """The model, and its losses and final state. A body that gives no loss skips the step."""
    model, losses = Model(), []
    optimizers = [make_optimizer(optimizer, model), torch.optim.SGD(model.parameters(), lr=0.1)]
    for index, batch in enumerate(loop(model, loader)):
        if (loss := body(model, index, batch)) is not None:
            loss.backward()
            losses.append(loss.detach())
            for each in optimizers:
                each.step()
                each.zero_grad()
    return model, [losses, *snapshot(model, optimizers[0])]


def assert_as_the_plain_loop(make_loader, prefetched, **options):
    model, result = run(hb.prefetch, make_loader(), **options)
    assert_same(result, run(plain, make_loader(), **options)[1])
    assert hb.stats(model)["prefetched_lookups"] == prefetched


@pytest.fixture
def assert_threads_end():
    """Checks that no thread is left of those started since the test began."""
    before = set(threading.enumerate())

    def check():
        for thread in set(threading.enumerate()) - before:
            thread.join(DEADLINE)
            assert not thread.is_alive()

    return check


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_has_the_bits_of_the_plain_loop(optimizer):
    assert_as_the_plain_loop(lambda: batches(8), 8, optimizer=optimizer)


@pytest.mark.parametrize("depth", [1, 2, 5])
@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_each_batch_comes_once_and_in_order(count, depth, assert_threads_end):
    given = [parts(batch) for batch in hb.prefetch(Model(), iter(batches(count)), depth)]
    assert_same(given, [parts(batch) for batch in batches(count)])
    assert_threads_end()


CONTAINERS = {
    "tuple": (lambda x, y: (x, y), lambda batch: batch),
    "list": (lambda x, y: [y, x], lambda batch: batch[::-1]),
    "dict": (lambda x, y: {"x": x, 3: y}, lambda batch: (batch["x"], batch[3])),
    "ordered": (lambda x, y: OrderedDict(x=x, y=y), lambda batch: batch.values()),
    "namedtuple": (Pair, lambda batch: (batch.features, batch.labels)),
    "dataclass": (Record, lambda batch: (batch.features, batch.labels)),
    "nested": (
        lambda x, y: {"in": [Record((None, x), y)]},
        lambda batch: (batch["in"][0].features[1], batch["in"][0].labels),
    ),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_features_are_found_in_any_container_which_keeps_its_type(kind):
    pack, unpack = CONTAINERS[kind]
    loader = [pack(features, randn(4, seed=seed)) for seed, features in enumerate(batches(3))]

    def body(model, index, batch):
        assert type(batch) is type(loader[index])
        features, labels = unpack(batch)
        return model(features) * labels.square().mean()

    assert_as_the_plain_loop(lambda: loader, 3, body=body)


def test_other_leaves_pass_through():
    token = object()
    record = Record(random_batch(0), torch.tensor(2.0), source="day 3")
    object.__setattr__(record, "derived", 7)
    (batch,) = hb.prefetch(Model(), [(record, token, "text", None, 1.5)])
    assert batch[1:] == (token, "text", None, 1.5)
    assert (batch[0].source, batch[0].derived, batch[0].labels.item()) == ("day 3", 7, 2)


def test_batches_without_the_tables_features_pass_through():
    loader = [torch.ones(2), random_batch(0, keys=["other"]), random_batch(0)["a"]]
    tensor, keyed, jagged = hb.prefetch(Model(), loader)
    assert_same([tensor, parts(keyed), jagged.values()], [loader[0], parts(loader[1]), loader[2].values()])


def test_torchrec_batches_stay_theirs_and_are_prefetched():
    torchrec = pytest.importorskip("torchrec")
    utils = pytest.importorskip("torchrec.datasets.utils")

    def loader():
        for ours in batches(4):
            theirs = torchrec.KeyedJaggedTensor(ours.keys(), ours.values(), lengths=ours.lengths().int())
            yield utils.Batch(torch.ones(ours.stride(), 2), theirs, torch.ones(ours.stride()))

    def body(model, index, batch):
        assert type(batch.sparse_features) is torchrec.KeyedJaggedTensor
        assert_same(batch.sparse_features["b"].values(), batches(4)[index]["b"].values())
        return model(batch.sparse_features)

    assert_as_the_plain_loop(loader, 4, body=body)


def test_a_loader_may_refill_one_buffer():
    def loader():
        values, lengths, scale = (
            torch.zeros(12, dtype=torch.int64),
            torch.zeros(4, dtype=torch.int32),
            torch.ones(1),
        )
        batch = {"features": hb.KeyedJaggedTensor(["a", "b"], values, lengths=lengths), "scale": scale}
        for index in range(6):
            values.numpy()[:] = range(index, index + 12)
            lengths.numpy()[:] = [index, 6 - index, 5, 1]
            scale.fill_(index + 1)
            yield batch

    assert_as_the_plain_loop(
        loader, 6, body=lambda model, _, batch: model(batch["features"]) * batch["scale"][0]
    )


def test_a_batch_that_the_body_edits_is_looked_up_as_it_is_then():
    def body(model, index, features):
        if index == 1:
            features.values().numpy()[-1] += 100  # NumPy leaves no mark on the tensor
        elif index == 5:
            features = hb.KeyedJaggedTensor(["b", "a"], features.values(), lengths=features.lengths())
        elif index == 3:
            features.lengths().copy_(features.lengths().roll(1))
        elif index == 4:  # new tensors with the same contents still match
            features = hb.KeyedJaggedTensor(
                ["a", "b"], features.values().clone(), lengths=features.lengths().clone()
            )
        return model(features)

    assert_as_the_plain_loop(lambda: batches(6), 3, body=body)


def test_weights_that_the_body_edits_or_learns_are_used_as_they_are_then():
    def results(loop):
        tables = one_table(is_weighted=True)
        optimizer, seen = make_optimizer("SGD", tables), []
        loader = [
            hb.KeyedJaggedTensor(x.keys(), x.values(), randn(len(x.values())), x.lengths())
            for x in batches(4)
        ]
        for index, features in enumerate(loop(tables, loader)):
            if index == 1:
                features.weights().numpy()[0] = 9
            weights = features.weights().requires_grad_(index == 2)
            pooled = tables(features).values()
            pooled.square().sum().backward()
            optimizer.step()
            seen.append([pooled.detach(), weights.grad])
        return [seen, tables.state_dict()]

    assert_same(results(hb.prefetch), results(plain))


def test_a_batch_may_be_skipped_or_looked_up_twice_and_in_any_mode():
    def body(model, index, features):
        if index == 1:
            return None
        if index == 2:
            return model(features) + 2 * model(features)
        if index == 3:
            return model.tables.unpooled(features)["b"].values().square().sum()
        model.tables.train(index != 4).table("a").requires_grad_(index != 5)
        return model(features)

    assert_same(run(hb.prefetch, batches(7), body)[1], run(plain, batches(7), body)[1])


def test_writes_and_erases_are_seen_by_batches_that_were_prefetched_before_them():
    def body(model, index, features):
        model.tables.table("a").write(torch.arange(index, 30, 3)[:8], randn(8, 4, seed=index))
        model.tables.table("b").erase(torch.arange(index, 30, 2))
        return model(features)

    assert_as_the_plain_loop(lambda: batches(5), 5, body=body)


def test_one_batch_feeds_two_collections():
    def results(loop):
        model = torch.nn.ModuleList([one_table(name="a"), one_table(name="b")])
        optimizer = make_optimizer("Adagrad", model)
        for features in loop(model, batches(3)):
            sum(tables(features).values().exp().sum() for tables in model).backward()
            optimizer.step()
        return model.state_dict(), hb.stats(model)["prefetched_lookups"]

    assert_same(results(hb.prefetch), (results(plain)[0], 6))


def test_an_eval_loop_nests_in_a_training_loop():
    def with_eval(loop):
        def body(model, index, features):
            with torch.no_grad():
                held_out = sum(model.eval()(batch) for batch in loop(model, batches(3, first=10)))
            return model.train()(features) + held_out

        return run(loop, batches(4), body)

    model, result = with_eval(hb.prefetch)
    assert_same(result, with_eval(plain)[1])
    assert hb.stats(model)["prefetched_lookups"] == 4 * (1 + 3)


@pytest.mark.parametrize("depth", [1, 3])
def test_the_loader_runs_while_the_body_does_but_only_so_far_ahead(depth):
    loaded = [threading.Event() for _ in range(12)]

    def loader():
        for event in loaded:
            event.set()
            yield random_batch(0)

    for index, _ in zip(range(5), hb.prefetch(Model(), loader(), depth), strict=False):
        assert loaded[index + depth].wait(DEADLINE)
        assert not loaded[index + depth + 3].wait(0.01)


@pytest.mark.parametrize("how", ["break", "raise", "close", "unused"])
def test_leaving_early_ends_the_threads_and_leaves_no_trace(how, assert_threads_end):
    model = Model()
    endless = map(random_batch, itertools.count())

    def fail():
        for _ in hb.prefetch(model, endless):
            raise ZeroDivisionError

    if how == "break":
        for features in hb.prefetch(model, endless):
            model(features)
            break
    elif how == "raise":
        with pytest.raises(ZeroDivisionError):
            fail()
    elif how == "close":
        iterator = iter(hb.prefetch(model, endless))
        next(iterator)
        iterator.close()
    else:
        hb.prefetch(model, endless)
    assert_threads_end()
    assert hb.stats(model)["rows"] == 0


@pytest.mark.parametrize("count", [0, 1, 4])
def test_an_error_of_the_loader_comes_after_the_batches_before_it(count, assert_threads_end):
    error, seen = OSError("the disk is gone"), []

    def loader():
        yield from batches(count)
        raise error

    with pytest.raises(OSError, match="the disk is gone") as caught:
        seen.extend(parts(batch) for batch in hb.prefetch(Model(), loader()))
    assert caught.value is error
    assert_same(seen, [parts(batch) for batch in batches(count)])
    assert_threads_end()


def test_a_malformed_batch_raises_at_its_own_lookup_and_the_loop_goes_on():
    def loader():
        bad = hb.KeyedJaggedTensor(["a", "b"], torch.arange(3), lengths=torch.tensor([4, -1]))
        return [*batches(2), bad, *batches(2, first=2)]

    def body(model, index, features):
        if index != 2:
            return model(features)
        with pytest.raises(ValueError, match='"b"'):
            model(features)
        return None

    assert_as_the_plain_loop(loader, 4, body=body)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"depth": 0}, ValueError, "depth"),
        ({"depth": -1}, ValueError, "depth"),
        ({"depth": 1.5}, TypeError, "int"),
        ({"uneven": "drop"}, ValueError, "uneven"),
        ({"device": "nowhere"}, RuntimeError, "nowhere"),
        ({"model": [torch.ones(1)]}, TypeError, "module"),
        ({"batches": 3}, TypeError, "iterable"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused(arguments, error, message, assert_threads_end):
    with pytest.raises(error, match=message):
        list(hb.prefetch(**({"model": Model(), "batches": batches(2)} | arguments)))
    assert_threads_end()


def test_a_device_gets_everything_but_the_features_of_the_tables():
    model, other = Model(), random_batch(1, keys=["other"])
    loader = [{"features": random_batch(0), "labels": torch.ones(8), "other": other, "bags": other["other"]}]
    for batch in hb.prefetch(model, loader, device="meta"):
        assert [batch["labels"].is_meta, batch["other"].values().is_meta, batch["bags"].values().is_meta] == [
            True
        ] * 3
        assert_same(parts(batch["features"]), parts(random_batch(0)))
        model(batch["features"])
    assert loader[0]["labels"].is_cpu
    assert hb.stats(model)["prefetched_lookups"] == 1


def test_the_profiler_names_each_stage():
    with torch.profiler.profile() as profile:
        run(lambda model, loader: hb.prefetch(model, loader, device="cpu"), batches(6))
    stages = {f"hashbag.{stage}" for stage in ("load", "copy", "plan", "pool", "update", "wait_for_batch")}
    assert stages <= {event.name for event in profile.events()}


def test_a_profiler_may_start_and_stop_while_stages_run():
    model, names = Model(), set()
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=3),
        on_trace_ready=lambda done: names.update(event.name for event in done.events()),
    ) as profile:
        for batch in hb.prefetch(model.eval(), (random_batch(seed, samples=2000) for seed in range(40))):
            model(batch)
            profile.step()
    assert {"hashbag.load", "hashbag.plan"} <= names


def test_leaving_a_data_loader_early_drops_its_iterator_at_once():
    loader = (batch for batch in batches(9))
    alive, loop = weakref.ref(loader), hb.prefetch(Model(), loader)
    del loader
    gc.disable()
    try:
        next(loop)
        loop.close()
        assert alive() is None
    finally:
        gc.enable()


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Wrapper(MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)

    x = property(lambda self: self["x"])


@pytest.mark.parametrize("kind", [AttributeDict, Wrapper, SimpleNamespace])
def test_the_users_own_containers_are_rebuilt_and_left_as_they_were(kind):
    given = [kind(x=torch.ones(3), ids=random_batch(0))]
    (moved,) = hb.prefetch(Model(), given, device="meta")
    assert (type(moved), moved.x.device.type) == (kind, "meta")
    assert_same(given[0].x, torch.ones(3))


def test_nothing_is_planned_early_where_torch_takes_every_core(set_threads):
    set_threads(max(os.cpu_count(), 2))
    assert_as_the_plain_loop(lambda: iter(batches(4)), 0)


def test_a_loader_may_refill_a_large_buffer():
    buffer = torch.zeros(300, 200, dtype=torch.float64)
    loader = (buffer.fill_(step) for step in range(5))
    assert_same(list(hb.prefetch(Model(), loader)), [torch.full_like(buffer, step) for step in range(5)])


def test_stats_count_lookups_and_those_that_were_prefetched():
    model, _ = run(hb.prefetch, batches(3))
    model(random_batch(9))
    rows = sum(len({int(value) for batch in batches(3) for value in batch[key].values()}) for key in "ab")
    stats = hb.stats(model)
    (table_bytes,) = stats.pop("table_bytes_by_rank")
    assert table_bytes >= 3 * 4 * rows
    assert stats == {
        "admitted": rows,
        **dict.fromkeys(("waiting", "refused", "evicted", "expired"), 0),
        "cache_hit_rate": None,
        "lookups": 4,
        "prefetched_lookups": 3,
        "rows": rows,
        "rows_by_rank": [rows],
        "shard_balance": 1.0,
        "collectives": 0,
        "bytes_sent": 0,
        "bytes_sent_by_rank": [0],
        "wait_seconds": 0,
        "wait_seconds_by_rank": [0],
    }
