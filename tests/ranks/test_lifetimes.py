"""Ranks that idle, leave or are killed."""

import os
import signal
import time

import pytest
import torch.distributed as dist

import hashbag as hb
from tests.ranks import program, workload
from tests.ranks.job import Job, assert_agrees_with_one_process, on, play
from tests.ranks.pool import LOOPBACK, Pool
from tests.ranks.workload import Model, step


@pytest.mark.parametrize("ending", ["destroy", "exit"])
def test_serve_returns_when_the_trainers_exit(tmp_path, ending):
    job = Job(4, 2)
    with program.started(tmp_path, job, ending, range(job.ranks), LOOPBACK) as process:
        program.finish(process)
    assert_agrees_with_one_process(program.outcomes(tmp_path, job), program.train, job, {})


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
    with pytest.raises(RuntimeError, match="memory rank"):
        hb.serve(model, optimizers)


@on(Job(2, 1), Job(4, 2))
def test_trainers_raise_if_a_memory_rank_was_given_another_optimizer(job):
    odd = job.rank == job.ranks - 1

    def train():
        job.train(*job.start(optimizer="Adam" if odd else "SGD"), job.batches(2))

    with pytest.raises((RuntimeError, ValueError), match="optimizer"):
        train()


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


def lose_a_rank(job, victim, how=signal.SIGKILL):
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
                os.kill(pids[victim], how)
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
