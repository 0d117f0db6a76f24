"""Checkpoints of sharded tables."""

import errno
import os
import signal
import time

import pytest
import torch

import hashbag as hb
from hashbag.checkpoint import parts
from tests.checkpoint.support import files, kinds, parts_in, read_manifest, strays
from tests.ranks import workload
from tests.ranks.conftest import Worlds
from tests.ranks.job import Job, play, state
from tests.ranks.pool import Pool
from tests.support import assert_same

POLICIES = {"user": {"admit_after": 2}, "item": {"ttl_steps": 2, "dtype": torch.bfloat16}}


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """Runs a function on a job's ranks, and gives the trainers' results."""
    worlds = Worlds(tmp_path_factory)
    yield lambda job, function, **arguments: [result for *_, result in worlds.run(function, job, **arguments)]
    worlds.close()


def start(job):
    return job.start(workload.Model(job.tables(**POLICIES)), "Adam")


def train_and_save(job, path, load=False):
    """Saves after every step, while later batches may be on their way."""
    model, optimizers = start(job)
    first = hb.load(path, model, optimizers) + 1 if load else 0
    for step, batch in enumerate(job.loop(model, job.batches(3, first)), first):
        job.forward(model, batch).backward()
        workload.step(optimizers)
        hb.save(path, model, optimizers, incremental=True, extra=step)
    return seen(model, optimizers)


def loaded(job, path, used=False):
    model, optimizers = start(job)
    for step, batch in enumerate(job.loop(model, job.batches(3 * used, 20))):
        job.forward(model, batch).backward()
        workload.step(optimizers)
        if step == 1:
            break
    hb.load(path, model, optimizers)
    return seen(model, optimizers)


def seen(model, optimizers):
    return state(model, optimizers), model.tables.table("user").stats()["waiting"]


@pytest.fixture(scope="module")
def saved_on_four(on, tmp_path_factory):
    path = tmp_path_factory.mktemp("four")
    return path, on(Job(4), train_and_save, path=path)[0]


@pytest.mark.parametrize(
    "job",
    [Job(1), Job(2), Job(3), Job(4, bucketing="modulo"), Job(4, 2, True, bucketing="table")],
    ids=str,
)
def test_saved_on_four_ranks_it_loads_on_any(on, saved_on_four, job):
    path, expected = saved_on_four
    assert kinds(path) == ["full", "incremental", "incremental"]
    for used in (False, True):
        for actual in on(job, loaded, path=path, used=used):
            assert_same(actual, expected)


def test_one_chain_goes_on_through_other_worlds_and_a_compaction(on, tmp_path):
    jobs = [Job(3, 1, True), Job(2, prefetch=True, bucketing="modulo"), Job(4, 2, True, remote=("user",))]
    for turn, job in enumerate(jobs):
        expected = on(job, train_and_save, path=tmp_path, load=turn > 0)[0]
        assert_same(loaded(Job(1), tmp_path), expected)
    assert kinds(tmp_path) == ["full"] + ["incremental"] * 8
    hb.compact(tmp_path)
    assert_same(on(jobs[0], loaded, path=tmp_path)[0], expected)
    assert not strays(tmp_path)


def straight(job):
    model, optimizers = start(job)
    job.train(model, optimizers, job.batches(6))
    return seen(model, optimizers)


@pytest.mark.parametrize("job", [Job(2, prefetch=True), Job(3, 1)], ids=str)
def test_a_resumed_job_gives_the_same_bits(on, tmp_path, job):
    on(job, train_and_save, path=tmp_path)
    assert_same(on(job, train_and_save, path=tmp_path, load=True), on(job, straight))


def roll_back_under_prefetch(job, path, prefetch):
    model, optimizers = job.start()
    batches = job.batches(6)
    for step, batch in enumerate(job.loop(model, batches) if prefetch else batches):
        if step == 4:
            hb.load(path, model, optimizers)
        job.forward(model, batch).backward()
        workload.step(optimizers)
        if step == 1:
            hb.save(path, model, optimizers)
    return state(model, optimizers)


def test_a_load_voids_the_lookups_that_are_under_way(on, tmp_path):
    results = [
        on(Job(3, 1, True), roll_back_under_prefetch, path=tmp_path, prefetch=p) for p in (True, False)
    ]
    assert_same(*results, tolerance=1e-5)


def refused_loads(job, path, message):
    model, optimizers = start(job)
    for _ in ("new", "used"):
        before = seen(model, optimizers)
        with pytest.raises(hb.CheckpointError, match=message):
            hb.load(path, model, optimizers)
        assert_same(seen(model, optimizers), before)
        job.train(model, optimizers, job.batches(2))


def test_damage_that_only_a_memory_rank_reads_changes_no_rank(on, tmp_path):
    job = Job(4, 2)
    on(job, train_and_save, path=tmp_path)
    part = tmp_path / parts_in(read_manifest(tmp_path)["tables"][1])[-1]["file"]
    part.write_bytes(bytes(part.stat().st_size))
    on(job, refused_loads, path=tmp_path, message=f"on rank 3: .*{part.name}")


def mistakes(job, path):
    with pytest.MonkeyPatch.context() as patch:
        if job.rank == job.ranks - 1:
            write = parts.write

            def full(file, *arguments):
                if (path / "full").exists():
                    raise OSError(errno.ENOSPC, "No space left on device")
                return write(file, *arguments)

            patch.setattr(parts, "write", full)
        model, optimizers = start(job)
    shared, own = path / "shared", path / ("shared" if job.rank == 0 else "elsewhere")
    job.train(model, optimizers, job.batches(2))
    hb.save(shared, model, optimizers)
    before = job.gather(files(shared))[0]
    with pytest.raises(hb.CheckpointError, match=r"on rank 1: .*shared file system"):
        hb.save(own, model, optimizers)
    with pytest.raises(hb.CheckpointError, match=r"on rank 1: .*shared file system"):
        hb.load(own, model, optimizers)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        hb.load(path / "absent", model)
    with pytest.raises(TypeError, match="extra is of type"):
        hb.save(shared, model, optimizers, extra=print if job.last else 0)
    with pytest.raises(RuntimeError, match=r"incremental=False .* incremental=True"):
        hb.save(shared, model, optimizers, incremental=job.last)
    (path / "full").touch()
    with pytest.raises(OSError, match=r"on rank 2: .*No space") as raised:
        hb.save(shared, model, optimizers)
    assert raised.value.errno == errno.ENOSPC
    job.gather(None)
    assert files(shared) == before
    job.train(model, optimizers, job.batches(1))


def test_an_error_on_one_rank_raises_on_all_and_training_goes_on(on, tmp_path):
    on(Job(3, 1), mistakes, path=tmp_path)


def slowly(job, path):
    delays, write = [2.3], parts.write
    if job.rank == 2:
        parts.write = lambda *arguments: (time.sleep(delays.pop() if delays else 0), write(*arguments))[1]
    return train_and_save(job, path)


def test_a_rank_may_work_for_longer_than_the_groups_timeout(tmp_path):
    with Pool(3, tmp_path, group_timeout=2) as pool:
        expected = pool.run(play, slowly, Job(3, 1), {"path": tmp_path / "saved"})[0][2]
    assert_same(loaded(Job(1), tmp_path / "saved"), expected)


def one_dies(job, path):
    model, optimizers = start(job)
    job.train(model, optimizers, job.batches(2))
    hb.save(path, model, optimizers)
    expected, write = seen(model, optimizers), parts.write
    job.train(model, optimizers, job.batches(1))
    if job.last:
        parts.write = lambda *arguments: (write(*arguments), os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match="another rank has ended"):
        hb.save(path, model, optimizers)
    return expected


def test_a_rank_that_is_killed_leaves_the_old_checkpoint_and_a_note_for_the_next_save(tmp_path):
    path = tmp_path / "saved"
    with Pool(2, tmp_path, may_die=True) as pool:
        expected = pool.run(play, one_dies, Job(2), {"path": path})[0][2]
    assert ".hashbag-saving" in strays(path)
    assert_same(loaded(Job(1), path), expected)
    train_and_save(Job(1), path, load=False)
    assert not strays(path)
