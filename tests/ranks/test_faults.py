"""Uneven, empty and malformed input, and ranks that disagree: every rank goes on or every rank raises."""

import pytest
import torch

import hashbag as hb
from tests.oracle import Spec
from tests.ranks import workload
from tests.ranks.job import Job, on, spread, state
from tests.ranks.workload import Model, join, make_batch, step
from tests.support import assert_same, batch, ids

SEVERAL = [(2, 0, False), (3, 0, True), (3, 1, False), (4, 1, True), (4, 2, True)]
PREFETCHING = [(2, 0, True), (4, 0, True), (3, 1, True), (4, 2, True)]


def remade(features, **parts):
    own = {"values": features.values(), "weights": features.weights(), "lengths": features.lengths()}
    return hb.KeyedJaggedTensor(**({"keys": features.keys()} | own | parts))


@on(
    *(
        Job(*world, False, 2, "modulo", exchange)
        for world in [(2, 0), (3, 2)]
        for exchange in ("rows", "pooled")
    )
)
def test_a_mean_over_two_owners_divides_by_the_whole_bag_and_leaves_the_input_alone(job):
    tables, optimizers = job.start(job.tables([Spec("item", 3, ("a",), "mean")], is_weighted=True))
    tables.table("item").write(torch.arange(4), torch.full((4, 3), 2.0))
    features = batch(a=[[0, 1, 2, 3], [3, 0], [1, 1, 1, 2]], weights=torch.ones(10))
    gradient = torch.ones(3, 3)
    inputs = [features.values(), features.lengths(), features.weights(), gradient]
    before = [tensor.clone() for tensor in inputs]
    pooled = tables(features).values()
    pooled.backward(gradient)
    step(optimizers)
    assert_same(pooled, torch.full((3, 3), 2.0))
    assert_same(inputs, before)


@on(*spread(SEVERAL, 0))
def test_ranks_may_have_only_empty_bags_or_other_types_of_input(job):
    def own(rank, index):
        one = make_batch(rank, index)
        features = one.features
        if (rank == 0 and index == 0) or index == 1:
            one.features = remade(
                features, values=ids(), weights=torch.ones(0), lengths=features.lengths() * 0
            )
        return one

    model, optimizers = job.start()
    batches = [join([own(rank, index) for rank in job.parts]) for index in range(5)]
    if job.last:
        batches[2].features = remade(batches[2].features, lengths=batches[2].features.lengths().int())
        batches[3].features = remade(batches[3].features, lengths=None, offsets=batches[3].features.offsets())
        batches[4].features = batches[4].features.permute([5, 3, 2, 0, 4])
    job.train(model, optimizers, batches)
    job.note_state(model, optimizers)


@on(*spread(SEVERAL, 1))
def test_a_caller_may_refill_its_buffers_between_backward_and_step(job):
    model, optimizers = job.start(Model(job.tables(is_weighted=True)))
    for one in job.loop(model, job.batches(3)):
        job.forward(model, one).backward()
        if job.rank is not None:
            for tensor in (one.features.values(), one.features.lengths(), one.features.weights()):
                tensor.zero_()
        step(optimizers)
    job.note_state(model, optimizers)


@on(*spread(SEVERAL, 2))
def test_a_rank_may_leave_a_lookup_unused_or_skip_backward(job):
    tables, optimizers = job.start(job.tables(), "Adam", weight_decay=0.2)
    for index, one in enumerate(job.loop(tables, job.batches(3))):
        users = [rank for rank in job.parts if rank != index % job.trainers]
        if job.rank is None:
            one = join([make_batch(rank, index) for rank in users])
        pooled = tables(one.features).values()
        if users:
            job.loss(pooled - 1).backward()
        step(optimizers)
    job.note_state(tables, optimizers)


def uneven_batches(job, counts):
    """This trainer's batches, or for one process each step's join of the trainers that have one."""
    present = [[rank for rank in job.parts if index < counts[rank]] for index in range(max(counts))]
    return [join([make_batch(rank, index) for rank in ranks]) for index, ranks in enumerate(present) if ranks]


@pytest.mark.parametrize("counts", [(3, 1, 2, 1), (0, 2, 0, 0)], ids=str)
@on(*spread(PREFETCHING, 0))
def test_ranks_with_fewer_batches_are_padded_so_each_sample_counts_once(job, counts):
    counts = counts[: job.trainers]
    model, optimizers = job.start(optimizer="Adam")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)
    for training in (True, False):
        predictions = []
        for one in job.loop(model.train(training), uneven_batches(job, counts)):
            assert len(one.labels) == len(one.dense) == one.features.stride()
            with torch.set_grad_enabled(training):
                predictions.append(model(one))
            if training:
                job.loss(predictions[-1] - one.labels).backward()
                step(optimizers)
                scheduler.step()
        job.note_own(*predictions)
        job.note_state(model, optimizers)


@on(*spread(PREFETCHING, 1))
def test_uneven_stop_ends_all_ranks_with_the_shortest(job):
    model, optimizers = job.start()
    for shortest in (2, 0, 1):
        batches = job.batches(shortest if job.last or job.rank is None else 5)
        for one in batches if job.rank is None else hb.prefetch(model, batches, job.depth, uneven="stop"):
            job.forward(model, one).backward()
            step(optimizers)
    job.note_state(model, optimizers)


@on(*spread([(1, 0, True), (2, 1, True), *PREFETCHING], 2))
def test_short_data_sets_and_loops_left_early_train_each_batch_once(job):
    model, optimizers = job.start(optimizer="Adam")
    for count in (0, 1, 2):
        for one in job.loop(model.eval(), job.batches(6, first=20)):
            job.forward(model, one)
            break
        job.train(model.train(), optimizers, job.batches(count, first=count))
    for one in job.loop(model, job.batches(6, first=5)):
        job.forward(model, one).backward()
        step(optimizers)
        break
    job.train(model, optimizers, job.batches(2, first=10))
    assert optimizers[0].state_dict()["state"][0]["step"] == 6
    job.note_state(model, optimizers)


@on(*spread(PREFETCHING, 3))
def test_a_loader_that_fails_on_one_rank_raises_on_all_after_the_same_batches(job):
    def loader():
        yield from job.batches(2)
        if job.last or job.rank is None:
            raise OSError("the disk is gone")
        yield from job.batches(4, first=2)

    model, optimizers = job.start()
    with pytest.raises(OSError, match="the disk is gone"):
        job.train(model, optimizers, loader())
    job.train(model, optimizers, job.batches(2, first=7))
    job.note_state(model, optimizers)


def malformed(features):
    lengths, values = features.lengths(), features.values()
    negative = lengths.clone()
    negative[:2] = torch.stack([negative[:2].sum() + 1, torch.tensor(-1)])
    return [
        remade(features, lengths=negative),
        remade(features, lengths=lengths[:-1]),
        remade(features, values=values[:-1]),
        remade(features, values=values.float()),
        remade(features, weights=features.weights()[:-1]),
        remade(features, weights=None),
        features.permute([0, 1, 2, 3, 4]),
    ]


def error_on_one_process(call, *arguments):
    with pytest.raises((TypeError, ValueError, KeyError, RuntimeError)) as caught:
        call(*arguments)
    return caught.type


@on(*spread(SEVERAL, 3))
def test_a_malformed_batch_on_one_rank_raises_on_all_and_training_goes_on(job):
    model, optimizers = job.start(Model(job.tables(is_weighted=True)))
    local = Job(1).tables(is_weighted=True)
    batches, errors = [job.batch(0)], [None]
    for index, bad in enumerate(malformed(job.batch(0).features)):
        batches += [job.batch(0), job.batch(index + 1)]
        errors += [error_on_one_process(local, bad), None]
        if job.rank in (None, index % job.trainers):
            batches[-2].features = bad
    for one, error in zip(job.loop(model, batches), errors, strict=True):
        if error:
            with pytest.raises(error):
                model(one)
        else:
            job.forward(model, one).backward()
            step(optimizers)
    job.note_state(model, optimizers)


@on(*spread(SEVERAL, 5))
def test_bad_arguments_to_a_handle_on_one_rank_raise_on_all_and_change_nothing(job):
    model, optimizers = job.start()
    job.train(model, optimizers, job.batches(1))
    for spec in workload.SPECS[:2]:
        table, good, rows = model.tables.table(spec.name), workload.UNIVERSE[:6], torch.ones(6, spec.dim)
        for method, arguments, bad in [
            ("read", [good], [good.float()]),
            ("erase", [good], [good.view(2, 3)]),
            ("write", [good, rows], [good, rows[:5]]),
            ("write", [good, rows], [good, rows[:, 1:]]),
        ]:
            with pytest.raises(error_on_one_process(getattr(Job(1).tables().table(spec.name), method), *bad)):
                getattr(table, method)(*(bad if job.last or job.rank is None else arguments))
    job.train(model, optimizers, job.batches(1, first=1))
    job.note_state(model, optimizers)


@on(*spread(SEVERAL, 6))
def test_a_bad_state_on_one_rank_is_refused_on_all_and_changes_no_table(job):
    tables, optimizers = job.start(job.tables(), "Adagrad")
    states = []
    for one in job.batches(2):
        tables(one.features).values().sum().backward()
        step(optimizers)
        states.append(state(tables, optimizers))
    weights, moments, _ = states[0]
    if job.last:
        weights["embedding_bags.item.weight"] = weights["embedding_bags.item.weight"][:, 1:]
        moments["state"][1]["sum"] = moments["state"][1]["sum"][1:]
    with pytest.raises(RuntimeError, match="item"):
        tables.load_state_dict(weights)
    with pytest.raises(ValueError, match="item"):
        optimizers[0].load_state_dict(moments)
    assert_same(state(tables, optimizers), states[1])


def backward(job, tables):
    tables(job.batch(0).features).values().sum().backward()


# What most trainers do, and what the last does instead.
MISMATCHES = {
    "step-lookup": (
        lambda job, tables, sparse: sparse.step(),
        lambda job, tables, sparse: backward(job, tables),
    ),
    "lookup-len": (
        lambda job, tables, sparse: backward(job, tables),
        lambda job, tables, sparse: len(tables.table("user")),
    ),
    "read-erase": (
        lambda job, tables, sparse: tables.table("item").read([0]),
        lambda job, tables, sparse: tables.table("item").erase([0]),
    ),
    "two-tables": (
        lambda job, tables, sparse: tables.table("user").erase([0]),
        lambda job, tables, sparse: tables.table("tag").erase([0]),
    ),
    "pooled-unpooled": (
        lambda job, tables, sparse: tables(job.batch(0).features),
        lambda job, tables, sparse: tables.unpooled(job.batch(0).features),
    ),
    "state-clip": (
        lambda job, tables, sparse: tables.state_dict(),
        lambda job, tables, sparse: hb.optim.clip_grad_norm_(tables, 1),
    ),
}


@pytest.mark.parametrize("mismatch", MISMATCHES)
@on(Job(2), Job(4, 1))
def test_ranks_in_different_operations_all_raise_and_change_nothing(job, mismatch):
    tables, optimizers = job.start(job.tables())
    backward(job, tables)
    step(optimizers)
    before = state(tables, optimizers)
    with pytest.raises(RuntimeError, match="rank"):
        MISMATCHES[mismatch][job.last](job, tables, optimizers[0])
    assert_same(state(tables, optimizers), before)


@on(*spread(SEVERAL, 7))
def test_ranks_in_different_modes_all_raise(job):
    tables, _ = job.start(job.tables())
    switches = [tables.train, tables.table("user").requires_grad_, tables.table("item").requires_grad_]
    for one, switch in zip(job.loop(tables, job.batches(3)), switches, strict=True):
        switch(not job.last)
        with pytest.raises(RuntimeError, match=r"eval|frozen|mode"):
            tables(one.features)
        switch(True)
        tables(one.features)


@on(*spread(SEVERAL, 8))
def test_ranks_with_different_hyperparameters_all_raise_and_can_step_once_they_agree(job):
    model, optimizers = job.start(optimizer="Adam")
    changes = [(0, "lr", 0.2), (1, "betas", (0.5, 0.9)), (3, "weight_decay", 0.1)]
    for one, (table, name, value) in zip(job.loop(model, job.batches(3)), changes, strict=True):
        job.forward(model, one).backward()
        if job.last:
            optimizers[0].param_groups[table][name] = value
        if job.rank is not None:
            with pytest.raises(RuntimeError, match=f"hyperparameters|{name}"):
                optimizers[0].step()
        optimizers[0].param_groups[table][name] = value
        step(optimizers)
    job.note_state(model, optimizers)


@on(Job(2), Job(3, 1))
def test_training_a_table_that_has_no_optimizer_raises(job):
    tables, _ = job.start(job.tables(), tables=["user", "tag", "bucket"])
    with pytest.raises(RuntimeError, match=r"item.*optimizer"):
        backward(job, tables)


@on(Job(2), Job(3, 1))
def test_clipping_with_torch_makes_the_step_raise(job):
    model, optimizers = job.start()
    model(job.batch(0)).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match=r"hashbag\.optim\.clip_grad_norm_"):
        optimizers[0].step()
