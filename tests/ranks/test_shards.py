"""Where rows live, what handles say of them, and what the exchange costs."""

import math
from collections import Counter

import pytest
import torch

import hashbag as hb
from tests.oracle import Spec
from tests.ranks import workload
from tests.ranks.job import Job, on, spread, state
from tests.ranks.workload import NAMES, UNIVERSE, Model, step
from tests.support import EXTREME_IDS, assert_same, batch, ids, randn

WORLDS = [(1, 0, False), (2, 0, True), (3, 0, False), (4, 0, True), (2, 1, True), (3, 1, False), (4, 2, True)]


def mix64(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def fill(table, row_ids):
    table.write(row_ids, torch.ones(len(row_ids), table.stats()["dim"]))


@on(*(Job(*world, bucketing=b) for world in [(3, 0), (4, 0), (4, 2), (4, 3)] for b in ("hash", "modulo")))
def test_a_row_lives_with_the_owner_that_its_id_gives(job):
    tables, _ = job.start(job.tables())
    row_ids = [*EXTREME_IDS, *range(-40, -2, 3), *range(4, 90, 4)]
    key = mix64 if job.bucketing == "hash" else int
    for name in ("user", "item"):
        fill(tables.table(name), ids(*row_ids))
        owners = job.memory_ranks if job.is_remote(name) else job.trainers
        counts = Counter(key(row_id) % owners for row_id in row_ids)
        stats = tables.table(name).stats()
        assert stats["rows"] == len(row_ids)
        assert stats["shard_rows"] == [counts[owner] for owner in range(owners)]
        assert stats["shard_balance"] == pytest.approx(max(counts.values()) * owners / len(row_ids))
    hashed = tables.table("bucket").stats()["shard_rows"]
    assert sum(hashed) == 7
    assert max(hashed) == math.ceil(7 / (job.memory_ranks or job.trainers))


@on(Job(2, bucketing="table"), Job(4, bucketing="table"))
def test_bucketing_by_table_keeps_each_table_whole_and_uses_every_rank(job):
    tables, _ = job.start(job.tables([Spec(f"t{index}", 4, ("a",)) for index in range(4)]))
    for index in range(4):
        fill(tables.table(f"t{index}"), torch.arange(10))
        assert tables.table(f"t{index}").stats()["shard_rows"] == [10]
    assert hb.stats(tables)["rows_by_rank"] == [40 // job.ranks] * job.ranks


@on(Job(2), Job(3), Job(4), Job(4, bucketing="modulo"))
def test_multiples_of_the_world_size_are_balanced_unless_modulo_was_asked_for(job):
    tables, optimizers = job.start(job.tables([Spec("a", 2, ("a",))]))
    features = hb.KeyedJaggedTensor(["a"], job.ranks * torch.arange(40_000), lengths=ids(40_000))
    tables(features).values().sum().backward()
    step(optimizers)
    stats = hb.stats(tables)
    assert stats["rows"] == 40_000
    assert stats["shard_balance"] == pytest.approx(1 if job.bucketing == "hash" else job.ranks, abs=0.05)


@on(*spread(WORLDS, 0))
def test_handles_speak_of_the_whole_table_while_each_rank_passes_its_own_ids(job):
    tables, _ = job.start(job.tables())
    for spec in workload.SPECS:
        table = tables.table(spec.name)
        for rank in job.parts:
            some = UNIVERSE[: 9 * rank + 5 * (rank != 1)].repeat(2) if rank != 2 else ids()
            table.write(some, randn(len(some), spec.dim, seed=rank))
        job.note([len(table), table.ids(), table.read(UNIVERSE)])
        for rank in job.parts:
            table.erase(UNIVERSE[rank::7])
        job.note_own(torch.cat([table.read(UNIVERSE[: 11 * rank].flip(0)) for rank in job.parts]))
        job.note([table.ids(), table.stats()["rows"], table.stats()["dim"]])


@pytest.mark.parametrize(
    ("job", "name"),
    [
        (Job(1), "user"),
        (Job(2, prefetch=True), "item"),
        (Job(3, bucketing="modulo"), "user"),
        (Job(4, bucketing="table", exchange="rows"), "item"),
        (Job(2, 1, True, exchange="pooled"), "item"),
        (Job(3, 1, True), "user"),  # a local table is full, and the remote one must not change
        (Job(4, 2, True), "item"),  # the other way round
    ],
    ids=str,
)
def test_max_rows_counts_the_whole_table_and_a_refused_change_changes_no_table(job, name):
    specs = [Spec("user", 3, ("a",)), Spec("item", 2, ("a",))]
    tables, optimizers = job.start(job.tables(specs, **{name: {"max_rows": 12}}), "Adam")
    table = tables.table(name)
    # With "modulo", all of these have one owner.
    fitting = batch(a=[[12 * index for index in range(job.rank, 12, job.trainers)]])
    one_more = batch(a=[[0, 12], [1] if job.last else []])
    for features in job.loop(tables, [fitting, one_more, fitting]):
        before = state(tables, optimizers)
        tables(features).values().sum().backward()
        if len(features.lengths()) == 2:
            with pytest.raises(hb.TableFullError, match=name):
                optimizers[0].step()
            optimizers[0].zero_grad()
            with pytest.raises(hb.TableFullError, match=name):
                fill(table, ids(0, 1) if job.last else ids(12))
            assert_same(state(tables, optimizers), before)
        else:
            step(optimizers)
        assert len(table) == 12
    assert optimizers[0].state_dict()["state"][0]["step"] == 2


@on(Job(2), Job(3, 1, True), Job(4, 2, True))
def test_a_step_that_a_full_table_refused_keeps_its_gradient(job):
    model, optimizers = job.start(Model(job.tables(item={"max_rows": 60})), "Adam")
    item, strangers = model.tables.table("item"), torch.arange(1000, 1058)
    fill(item, strangers)
    for index, one in enumerate(job.loop(model, job.batches(2))):
        job.forward(model, one).backward()
        if index == 0:
            with pytest.raises(hb.TableFullError):
                optimizers[0].step()
            item.erase(strangers)
        step(optimizers)
    job.note_state(model, optimizers)


@on(*spread(WORLDS, 3))
def test_stats_add_up_and_do_not_count_themselves(job):
    model, optimizers = job.start()
    job.train(model, optimizers, job.batches(3))
    tables = [model.tables.table(name).stats() for name in NAMES]
    stats = hb.stats(model)
    assert hb.stats(model) == stats
    job.note([stats["rows"], stats["lookups"], [table["rows"] for table in tables]])
    if job.rank is None:
        return

    for name in ("rows", "table_bytes", "bytes_sent", "wait_seconds"):
        assert len(stats[f"{name}_by_rank"]) == job.ranks
    assert all(other == stats["bytes_sent_by_rank"] for other in job.gather(stats["bytes_sent_by_rank"]))
    assert stats["rows"] == sum(stats["rows_by_rank"]) == sum(table["rows"] for table in tables)
    remote = sum(table["rows"] for name, table in zip(NAMES, tables, strict=True) if job.is_remote(name))
    assert sum(stats["rows_by_rank"][job.trainers :]) == remote
    kinds = [stats["rows_by_rank"][: job.trainers], stats["rows_by_rank"][job.trainers :]]
    worst = max(max(rows) * len(rows) / sum(rows) for rows in kinds if sum(rows))
    assert stats["shard_balance"] == pytest.approx(worst)
    for table in tables:
        assert table["weight_bytes"] >= 4 * table["rows"] * table["dim"]
        assert table["state_bytes"] >= 4 * table["rows"]
    assert sum(stats["table_bytes_by_rank"]) >= sum(table["weight_bytes"] for table in tables)
    assert stats["bytes_sent"] == sum(stats["bytes_sent_by_rank"])
    assert stats["bytes_sent"] >= sum(table["bytes_sent"] for table in tables)
    assert stats["wait_seconds"] == max(stats["wait_seconds_by_rank"][: job.trainers])
    assert stats["prefetched_lookups"] == (3 if job.prefetch else 0)
    for name in ("bytes_sent", "wait_seconds", "collectives"):
        assert (stats[name] > 0) == (job.ranks > 1)


def bytes_of_a_step(job):
    """With one trainer and one memory rank, every id and vector crosses once."""
    tables, optimizers = job.start(job.tables([Spec("long", 64, ("long",)), Spec("hot", 64, ("hot",))]))
    features = batch(
        long=[list(range(20 * sample, 20 * sample + 20)) for sample in range(500)],
        hot=[[sample % 100, (sample + 1) % 100] for sample in range(500)],
    )
    before = hb.stats(tables)["bytes_sent"]
    tables(features).values().sum().backward()
    step(optimizers)
    total = hb.stats(tables)["bytes_sent"] - before
    return total, *(tables.table(name).stats()["bytes_sent"] for name in ("long", "hot"))


def test_each_table_takes_the_exchange_that_sends_fewer_bytes(worlds):
    vector = 2 * 4 * 64  # there as a gradient, and back
    payloads = {
        "rows": [10_000 * (8 + vector), 100 * (8 + vector)],
        "pooled": [10_000 * 8 + 500 * (4 + vector), 1000 * 8 + 500 * (4 + vector)],
    }
    payloads["auto"] = [payloads["pooled"][0], payloads["rows"][1]]
    for exchange, expected in payloads.items():
        job = Job(2, 1, exchange=exchange, remote=("long", "hot"))
        ((_, _, sent),) = worlds.run(bytes_of_a_step, job)
        assert sent == pytest.approx([sum(expected), *expected], rel=0.1), exchange


def train_tables(job, tables, optimizers, steps):
    """Gives the collectives that it took."""
    before = hb.stats(tables)["collectives"]
    for one in job.loop(tables, job.batches(steps)):
        tables(one.features).values().sum().backward()
        step(optimizers)
    return hb.stats(tables)["collectives"] - before


def collectives_of_a_step(job, count):
    specs = [Spec(f"t{index}", 1 + index, (("history", "user")[index // 2 % 2],)) for index in range(count)]
    tables, optimizers = job.start(job.tables(specs))
    train_tables(job, tables, optimizers, 1)
    return train_tables(job, tables, optimizers, 4) / 4


@pytest.mark.parametrize("memory_ranks", [0, 1])
def test_a_step_takes_the_same_few_collectives_whatever_the_tables_and_ranks(worlds, memory_ranks):
    def counts(ranks, tables, prefetch=False):
        job = Job(ranks, memory_ranks, prefetch, remote=tuple(f"t{index}" for index in range(0, 40, 2)))
        return {result for *_, result in worlds.run(collectives_of_a_step, job, count=tables)}

    (few,) = counts(2, 2)
    assert 0 < few <= 6
    assert counts(2, 40) == counts(4, 40) == {few}
    # Prefetching adds a vote on the loop's end, and a second exchange of ids when one rank's batch is late.
    assert max(counts(4, 40, prefetch=True)) <= few + 2.25


@on(Job(2, prefetch=True), Job(2, 1, True))
def test_the_profiler_names_each_stage(job):
    tables, optimizers = job.start(job.tables())
    with torch.profiler.profile() as profile:
        train_tables(job, tables, optimizers, 6)
    stages = ["load", "plan", "route", "exchange_ids", "pool", "exchange_vectors", "merge"]
    stages += ["exchange_gradients", "update", "wait_for_batch"]
    missing = {f"hashbag.{stage}" for stage in stages} - {event.name for event in profile.events()}
    assert not missing, missing


@on(Job(2))
def test_stats_count_every_collective_that_torch_sees(job):
    tables, optimizers = job.start(job.tables())
    before = hb.stats(tables)["collectives"]
    with torch.profiler.profile() as profile:
        for one in hb.prefetch(tables, job.batches(3)):
            tables(one.features).values().sum().backward()
            step(optimizers)
    seen = sum(event.name.startswith("c10d::") for event in profile.events())
    assert hb.stats(tables)["collectives"] - before == seen > 0
