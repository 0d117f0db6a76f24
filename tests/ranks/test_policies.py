"""Admission, eviction and 16-bit rows in sharded tables."""

import pytest
import torch

import hashbag as hb
from tests.population import POLICIES, Population, label
from tests.ranks import workload
from tests.ranks.job import Job, on
from tests.support import assert_same

JOBS = [
    Job(2, exchange="rows", bucketing="modulo"),
    Job(3, prefetch=True, exchange="pooled", bucketing="modulo"),
    Job(4, 2, prefetch=True, exchange="rows", bucketing="modulo", remote=("a",)),
    Job(2, 1, prefetch=True, bucketing="modulo", remote=("a",)),
]


def drawn(rank, step):
    """Now and then every id is a multiple of 6, so that some owners get none."""
    ids = (torch.rand(12, generator=torch.Generator().manual_seed(100 * step + rank)) ** 3 * 90).long()
    return ids * 6 if step % 5 == 3 else ids + step // 2


def features(ids):
    return hb.KeyedJaggedTensor(["a"], ids, lengths=torch.ones(len(ids), dtype=torch.int64))


@on(*JOBS)
@pytest.mark.parametrize("policy", [POLICIES[0], POLICIES[1], POLICIES[-1]], ids=label)
def test_each_shard_admits_and_evicts_for_itself_and_no_read_is_stale(job, policy):
    config = hb.EmbeddingBagConfig(
        name="a", embedding_dim=2, weight_init_min=1, weight_init_max=1, **policy, **job.placement("a")
    )
    tables = job.distribute(hb.EmbeddingBagCollection([config]))
    optimizer = job.serve(hb.optim.SGD(tables, lr=job.trainers))
    owners = job.memory_ranks or job.trainers
    quotas = [
        {"max_rows": len(range(s, policy["max_rows"], owners))} if "evict" in policy else {}
        for s in range(owners)
    ]
    shards, values = [Population(**policy | quota) for quota in quotas], {}
    unseen = 0.0 if "admit_after" in policy else 1.0
    for step, batch in enumerate(job.loop(tables, [features(drawn(job.rank, step)) for step in range(25)])):
        pooled = tables(batch).values()
        assert pooled[:, 0].tolist() == pytest.approx(
            [values.get(i, unseen) for i in batch.values().tolist()]
        )
        (-pooled).sum().backward()
        optimizer.step()
        everyone = [i for rank in range(job.trainers) for i in drawn(rank, step).tolist()]
        learning = set().union(
            *(shard.step([i for i in everyone if i % owners == s])[0] for s, shard in enumerate(shards))
        )
        values = {
            i: values.get(i, 1.0) + everyone.count(i) * (i in learning)
            for shard in shards
            for i in shard.uses
        }
    assert tables.table("a").ids().tolist() == sorted(values)
    stats = tables.table("a").stats()
    for name in shards[0].totals:
        assert stats[name] == sum(shard.totals[name] for shard in shards)


@on(Job(2), Job(3, 1, prefetch=True, remote=tuple(workload.NAMES)))
def test_16_bit_rows_round_as_on_one_process(job):
    """The gradients are exact in any order of summation, so the bits are the same."""
    dtypes = {
        name: {"dtype": (torch.bfloat16, torch.float16)[i % 2]} for i, name in enumerate(workload.NAMES)
    }
    tables = job.distribute(job.tables(**dtypes))
    optimizer = job.serve(hb.optim.SGD(tables, lr=0.001))
    start = tables.state_dict()
    for batch in job.loop(tables, job.batches()):
        (
            sum(out.values().sum() for out in tables.unpooled(batch.features).values()) / len(job.parts)
        ).backward()
        optimizer.step()
    with pytest.raises(AssertionError):
        assert_same(tables.state_dict(), start)
    job.note(dict(tables.state_dict()))


@on(Job(2))
def test_a_table_whose_history_would_be_lost_is_not_distributed(job):
    tables = hb.EmbeddingBagCollection([hb.EmbeddingBagConfig(name="a", embedding_dim=2, ttl_steps=9)])
    optimizer = hb.optim.SGD(tables)
    tables(features(drawn(0, 0))).values().sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"hashbag\.load after"):
        hb.distribute(tables)
