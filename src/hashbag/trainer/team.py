"""The ranks of a run: which part each one plays, and what they tell each other outside the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

import hashbag as hb
from hashbag.trainer.failure import Failure

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """One process's view. The trainers come first, then the memory ranks."""

    rank: int = 0
    trainers: int = 1
    memory_ranks: int = 0

    @property
    def size(self) -> int:
        return self.trainers + self.memory_ranks

    @property
    def trains(self) -> bool:
        return self.rank < self.trainers

    @property
    def reports(self) -> bool:
        return self.rank == 0

    def tell_all(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def collect(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """All trainers' values, one trainer after another, on the rank that reports; none on the others."""
        if self.trainers == 1:
            return values
        group = hb.trainer_group()
        counts = torch.zeros(self.trainers, dtype=torch.int64)
        counts[self.rank] = len(values)
        dist.all_reduce(counts, group=group)
        sent = torch.zeros_like(counts)
        sent[0] = len(values)
        received = counts if self.reports else torch.zeros_like(counts)
        whole = np.empty(int(received.sum()), np.float32)
        dist.all_to_all_single(
            torch.from_numpy(whole), torch.from_numpy(values), received.tolist(), sent.tolist(), group=group
        )
        return whole


def divide_world(rank: int, size: int, trainers: int | None, memory_ranks: int) -> Team:
    """Fits the options to the processes that were started."""
    started = f"torchrun started {size} process{'es' * (size != 1)}"
    if trainers is not None and trainers + memory_ranks != size:
        raise Failure(
            f"{started}, but --ranks {trainers} and --memory-ranks {memory_ranks} make "
            f"{trainers + memory_ranks}; leave out --ranks, or change --nproc-per-node or --nnodes"
        )
    if memory_ranks >= size:
        raise Failure(
            f"{started}, so --memory-ranks {memory_ranks} leaves no trainer; lower it, or start more"
        )
    return Team(rank, size - memory_ranks, memory_ranks)


def require_same(by_rank: Sequence[Mapping[str, Any]]) -> None:
    """Refuses ranks that differ from the first in anything that they name."""
    for rank, named in enumerate(by_rank):
        for name, value in named.items():
            if value != by_rank[0][name]:
                raise Failure(
                    f"ranks 0 and {rank} differ in {name}: {by_rank[0][name]} and {value}; "
                    "give every host the same options, and every trainer the same files"
                )
