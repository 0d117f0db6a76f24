"""What `hb.distribute` keeps, replaces and refuses."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import hashbag as hb
from tests.ranks import workload
from tests.ranks.job import Job, on
from tests.ranks.workload import SPECS, Model, step
from tests.support import assert_same, ids


@on(Job(1), Job(3), Job(3, 1))
def test_the_model_is_changed_in_place_and_starts_from_the_dense_part_of_rank_zero(job):
    model = Model(job.tables())
    model.register_buffer("noise", torch.randn(3))
    keys = list(model.state_dict())
    distributed, optimizers = job.start(model)
    assert distributed is model
    assert list(model.state_dict()) == keys
    job.note_state(model, optimizers)


@on(Job(2), Job(3, bucketing="table"), Job(4, bucketing="modulo"), Job(3, 1), Job(4, 2))
def test_rows_that_ranks_hold_already_are_kept_and_the_lowest_rank_wins(job):
    tables = job.tables()
    for name, dim in [("user", 8), ("item", 5)] if job.rank < job.trainers else []:
        tables.table(name).write(ids(job.rank, job.rank + 1), torch.full((2, dim), 1.0 + job.rank))
    if job.rank == 0:
        tables.table("bucket").write(torch.arange(7), torch.ones(7, 17))
    job.start(tables)
    for name in ("user", "item"):
        table = tables.table(name)
        assert table.ids().tolist() == list(range(job.trainers + 1))
        assert table.read(table.ids())[:, 0].tolist() == [1, *range(1, job.trainers + 1)]
    assert_same(tables.table("bucket").read(torch.arange(7)), torch.ones(7, 17))


@on(Job(2), Job(3, 1))
def test_a_table_that_was_frozen_before_stays_frozen(job):
    model = Model(job.tables())
    model.tables.table("item").requires_grad_(False)
    model, optimizers = job.start(model, tables=["user", "tag", "bucket"])
    job.train(model, optimizers, job.batches(2))
    assert len(model.tables.table("item")) == 0
    job.note_state(model, optimizers)


def changed(**fields):
    return [SPECS[0], replace(SPECS[1], **fields), *SPECS[2:]]


# The odd rank's collection and options, and what the message must name.
DIFFERENCES = [
    (lambda job: job.tables(changed(dim=6)), {}, ["item", "embedding_dim", "5", "6"]),
    (lambda job: job.tables(changed(pooling="sum")), {}, ["item", "pooling", "sum", "mean"]),
    (lambda job: job.tables(changed(hash_size=9)), {}, ["item", "hash_size"]),
    (lambda job: job.tables(changed(features=("item",))), {}, ["item", "feature_names"]),
    (lambda job: job.tables(changed(name="other")), {}, ["item", "other"]),
    (lambda job: job.tables(item={"max_rows": 9}), {}, ["item", "max_rows"]),
    (lambda job: job.tables(SPECS[:3]), {}, ["bucket"]),
    (lambda job: job.tables(user={"placement": "remote"}), {}, ["user", "placement"]),
    (lambda job: hb.EmbeddingBagCollection(job.tables().embedding_bag_configs(), seed=1), {}, ["seed"]),
    (Job.tables, {"bucketing": "modulo"}, ["bucketing"]),
    (Job.tables, {"exchange": "rows"}, ["exchange"]),
]


@on(Job(2), Job(4), Job(3, 1))
def test_ranks_that_differ_all_fail_at_the_start_with_the_difference_named(job):
    odd = job.rank == job.ranks - 1
    for tables, options, words in DIFFERENCES:
        with pytest.raises(ValueError, match="".join(f"(?=.*{word})" for word in words)):
            job.distribute(tables(job) if odd else job.tables(), **(options if odd else {}))
    with pytest.raises(ValueError, match="memory_ranks"):
        hb.distribute(job.tables(), 1 - job.memory_ranks if odd else job.memory_ranks)
    model, optimizers = job.start()
    model(job.batch(0)).sum().backward()
    step(optimizers)


@on(Job(1), Job(2))
def test_bad_options_are_refused_by_name(job):
    for name, value in [
        ("bucketing", "row"),
        ("exchange", "ids"),
        ("memory_ranks", -1),
        ("memory_ranks", job.ranks),
    ]:
        with pytest.raises(ValueError, match=name):
            hb.distribute(job.tables(), **{name: value})


@on(Job(2))
def test_a_bad_option_on_one_rank_raises_on_all(job):
    with pytest.raises(ValueError, match="bucketing"):
        hb.distribute(job.tables(), bucketing="row" if job.last else "hash")


def test_distribute_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        hb.distribute(Job(1).tables())


@on(Job(2))
def test_an_optimizer_made_too_early_raises(job):
    tables = job.tables()
    early = hb.optim.SGD(tables, lr=0.1)

    def train():
        job.distribute(tables)(job.batch(0).features).values().sum().backward()
        early.step()

    with pytest.raises(RuntimeError, match="after"):
        train()


@on(Job(1), Job(2))
def test_remote_tables_without_memory_ranks_warn_and_train_as_ordinary_ones(job):
    model = Model(job.tables(item={"placement": "remote"}))
    if job.rank is not None:
        with pytest.warns(UserWarning, match="memory"):
            job.distribute(model)
    optimizers = workload.optimizers(model)
    job.train(model, optimizers, job.batches(2))
    job.note_state(model, optimizers)


@on(Job(2), Job(3, 1))
def test_one_rank_alone_can_print_a_sharded_model_but_not_copy_it(job):
    model, optimizers = job.start()
    if job.last:
        assert "bucket" in repr(model)
        for copier in (copy.deepcopy, pickle.dumps):
            with pytest.raises((TypeError, RuntimeError), match="state_dict"):
                copier(model.tables)
    job.train(model, optimizers, job.batches(1))


@on(Job(2), Job(3, 1))
def test_options_reach_ddp(job):
    model = Model(job.tables())
    model.unused = torch.nn.Linear(2, 2)
    model = job.distribute(model, find_unused_parameters=True)
    optimizers = job.serve(workload.optimizers(model))
    job.train(model, optimizers, job.batches(3))
    job.note_state(model, optimizers)


@on(Job(1), Job(2, 1), Job(4, 1))
def test_the_users_collectives_on_the_trainers_group_mix_with_prefetched_steps(job):
    model, optimizers = job.start()
    assert dist.get_process_group_ranks(hb.trainer_group()) == list(range(job.trainers))
    for batch in hb.prefetch(model, job.batches(3)):
        model(batch).sum().backward()
        assert job.gather(job.rank) == list(range(job.trainers))
        step(optimizers)
