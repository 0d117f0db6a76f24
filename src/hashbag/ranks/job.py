"""The process groups of a job, and how its memory ranks learn that the trainers have exited."""

import contextlib
import datetime
import multiprocessing.util
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hashbag.devices.accelerator import Accelerator
from hashbag.ranks.link import Bulk

_GOODBYE_TAG, _PROBE_TAG = 1, 2
# A memory rank waits as long as the trainers do other things. This is under 2^31 ms.
_IDLE_TIMEOUT = datetime.timedelta(days=24)


class Job:
    """Models that are distributed over the same ranks share one."""

    def __init__(self, memory_ranks: int) -> None:
        self.world = world = dist.group.WORLD
        assert world is not None
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.trainers = self.size - memory_ranks
        self.is_trainer = self.rank < self.trainers
        self.timeout: datetime.timedelta = world._get_backend(world._device_types[0]).options._timeout
        trainers = list(range(self.trainers))
        self.dense_group = dist.new_group(trainers, timeout=self.timeout)
        self.user_group = dist.new_group(trainers, timeout=self.timeout)
        # Ids and headers are in host memory, whatever the default group is for.
        self.table_group = dist.new_group(
            backend="gloo", timeout=self.timeout if self.is_trainer else _IDLE_TIMEOUT
        )
        self._bulk_group: dist.ProcessGroup | None = None
        self.models = 0
        # Set while the memory ranks serve a model: one ends that, the other completes what is under way.
        self.dismiss: Callable[[], None] | None = None
        self.drain: Callable[[], None] | None = None
        if not self.is_trainer:
            self._goodbyes = [self._receive(trainer, _GOODBYE_TAG) for trainer in trainers]
        elif memory_ranks:
            # Unlike atexit, this also runs in multiprocessing's children, and not in this process's own.
            multiprocessing.util.Finalize(None, self._say_goodbye, exitpriority=0)

    def bulk(self, accelerator: Accelerator | None) -> Bulk | None:
        """All ranks call it together, each with its model's accelerator."""
        backend = accelerator and accelerator.collectives(dist.get_backend_config())
        own = (backend, accelerator.identity()) if accelerator and backend else None
        everyones: list[Any] = [None] * self.size
        dist.all_gather_object(everyones, own, group=self.table_group)
        # NCCL refuses two ranks on one GPU.
        if not accelerator or None in everyones or len(set(everyones)) < self.size:
            return None
        if self._bulk_group is None:
            self._bulk_group = dist.new_group(backend=backend, timeout=self.timeout)
        return Bulk(self._bulk_group, accelerator)

    def trainers_have_exited(self) -> bool:
        """For a memory rank that has lost contact. If some have left in order, waits for the rest."""
        gone = [trainer for trainer in range(self.trainers) if self._is_gone(trainer)]
        try:
            for trainer in sorted(range(self.trainers), key=lambda trainer: trainer not in gone):
                self._goodbyes[trainer].wait(_IDLE_TIMEOUT if gone else self.timeout)
        except RuntimeError:
            return False
        return True

    def _is_gone(self, rank: int) -> bool:
        try:
            self._receive(rank, _PROBE_TAG)
        except RuntimeError:
            return True
        return False

    def _receive(self, rank: int, tag: int) -> Any:
        return self.table_group.recv([torch.zeros(1, device="cpu")], rank, tag)

    def _say_goodbye(self) -> None:
        """Waits for no other trainer, since that one may be waiting for this process to end."""
        if self.drain is None:
            return
        with contextlib.suppress(RuntimeError):
            self.drain()
            for rank in range(self.trainers, self.size):
                self.table_group.send([torch.zeros(1, device="cpu")], rank, _GOODBYE_TAG).wait()


_jobs: list[Job] = []


def join(memory_ranks: int) -> Job:
    """All ranks call this together."""
    _jobs[:] = [job for job in _jobs if job.world is dist.group.WORLD]
    job = next((job for job in _jobs if job.size - job.trainers == memory_ranks), None) or Job(memory_ranks)
    _jobs[:] = [*(other for other in _jobs if other is not job), job]
    return job


def latest() -> Job | None:
    return _jobs[-1] if _jobs and _jobs[-1].world is dist.group.WORLD else None


def trainer_group() -> dist.ProcessGroup:
    """The trainers' process group, for collectives that the memory ranks take no part in."""
    job = latest()
    if job is None:
        raise RuntimeError("there is no trainer group until hashbag.distribute has run")
    group: dist.ProcessGroup = job.user_group
    return group
