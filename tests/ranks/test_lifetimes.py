"""Ranks that idle, leave or are killed."""

import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hashbag as hb
from hashbag.ranks import member
from tests.ranks import program, workload
from tests.ranks.job import Job, assert_agrees_with_one_process, on, play
from tests.ranks.pool import LOOPBACK, Pool
from tests.ranks.workload import Model, step


@pytest.mark.parametrize(("world", "ending"), [(Job(3, 1), "destroy"), (Job(4, 2), "exit")], ids=str)
def test_serve_returns_when_the_trainers_exit(tmp_path, world, ending):
    with program.started(tmp_path, world, ending, range(world.ranks), LOOPBACK) as process:
        program.finish(process)
    assert_agrees_with_one_process(program.outcomes(tmp_path, world), program.train, world, {})


@on(Job(2, 1, True), Job(4, 2))
def test_serve_returns_when_the_trainers_distribute_another_model(job):
    first = job.distribute(Model(job.tables()))
    optimizers = workload.optimizers(first)
    if job.rank is not None and job.rank >= job.trainers:
        hb.serve(first, optimizers[0])
    else:
        job.train(first, optimizers, job.batches(2))
    second, optimizers = job.start(optimizer="Adam")
    job.train(second, optimizers, job.batches(2))
    job.note_state(second, optimizers)


@on(Job(2, 1), Job(4, 1))
def test_tables_raise_once_their_memory_ranks_are_dismissed(job):
    model, _ = job.start()
    hb.dismiss(model)
    with pytest.raises(RuntimeError, match="dismiss"):
        model(job.batch(0))
    with pytest.raises(RuntimeError, match="dismiss"):
        len(model.tables.table("item"))


@on(Job(2, 1))
def test_serve_raises_on_a_trainer(job):
    model, optimizers = job.start()
    with pytest.raises(RuntimeError, match=r"memory.rank"):
        hb.serve(model, optimizers)


@on(Job(2, 1), Job(4, 2))
def test_trainers_raise_if_a_memory_rank_was_given_another_optimizer(job):
    odd = job.rank == job.ranks - 1

    def train():
        model, optimizers = job.start(optimizer="Adam" if odd else "SGD")
        model(job.batch(0)).sum().backward()
        step(optimizers)

    with pytest.raises((RuntimeError, ValueError), match=r"SGD.*Adam"):
        train()


@on(Job(2, 1, remote=tuple(workload.NAMES)), Job(3, 1, True), Job(4, 2, True, fine_grained_updates=False))
def test_step_returns_before_a_memory_rank_has_begun_its_update(job):
    """A memory rank holds each update back until every trainer has said that its step has returned."""
    word, stage = torch.zeros(1), member.stage

    def held_back(name):
        for trainer in range(job.trainers) if name == "update" else ():
            dist.recv(word, trainer)
        return stage(name)

    model = job.distribute(Model(job.tables()))
    with mock.patch.object(member, "stage", held_back):
        optimizers = job.serve(workload.optimizers(model))
    for batch in job.loop(model, job.batches(3)):
        job.forward(model, batch).backward()
        step(optimizers)
        for rank in range(job.trainers, job.ranks) if job.rank is not None else ():
            dist.send(word, rank)
    job.note_state(model, optimizers)


GROUP_TIMEOUT = 2


def pause_between_steps(job):
    model, optimizers = job.start()
    for index, batch in enumerate(job.loop(model, job.batches(3))):
        job.forward(model, batch).backward()
        step(optimizers)
        if index == 0 and job.rank is not None:
            time.sleep(1.5 * GROUP_TIMEOUT)
    job.note_state(model, optimizers)


def test_a_memory_rank_may_idle_for_longer_than_the_groups_timeout(tmp_path):
    job = Job(2, 1, True)
    with Pool(job.ranks, tmp_path, GROUP_TIMEOUT) as pool:
        outcomes = pool.run(play, pause_between_steps, job, {})
    assert_agrees_with_one_process(outcomes[:1], pause_between_steps, job, {})


def lose_a_rank(job, victim):
    """Gives the error that ended this rank's work."""
    job.rank = dist.get_rank()
    pids = [None] * job.ranks
    dist.all_gather_object(pids, os.getpid())
    # A memory rank is killed by the first trainer, since it runs none of this loop.
    killer = victim if victim < job.trainers else 0
    try:
        model, optimizers = job.start()
        for index, batch in enumerate(job.loop(model, job.batches(30))):
            if index == 2 and job.rank == killer:
                os.kill(pids[victim], signal.SIGKILL)
            model(batch).sum().backward()
            step(optimizers)
    except RuntimeError as error:
        return f"raised {error}"
    return "finished"


@pytest.mark.parametrize(
    ("world", "victim"),
    [
        (Job(2), 0),
        (Job(3, prefetch=True), 2),
        (Job(2, 1), 0),
        (Job(3, 1, True), 1),
        (Job(3, 1), 2),
        (Job(4, 2, True), 3),
    ],
    ids=str,
)
def test_when_a_rank_is_killed_all_the_others_raise(tmp_path, world, victim):
    with Pool(world.ranks, tmp_path, group_timeout=5, may_die=True) as pool:
        results = pool.run(lose_a_rank, world, victim)
    assert results.pop(victim) == f"exit code {-signal.SIGKILL}"
    assert all(result.startswith("raised") for result in results), results
