"""The all-to-all exchanges among all ranks, on groups that nothing else uses."""

import array
import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hashbag._engine import Parcels
from hashbag.devices.accelerator import Accelerator
from hashbag.ranks.packing import pack, unpack
from hashbag.tables.arrays import from_dlpack


class LostContactError(RuntimeError):
    """A collective failed. Nothing more can be exchanged."""


@dataclasses.dataclass
class Traffic:
    """Of one rank."""

    collectives: int = 0
    bytes_sent: int = 0
    wait_seconds: float = 0.0


class Bulk(NamedTuple):
    """The way of vectors and gradients, where all ranks have a GPU: a group that sends from its memory."""

    group: dist.ProcessGroup
    accelerator: Accelerator


class Transfer:
    """An all-to-all exchange that is under way."""

    def __init__(self, work: Any, traffic: Traffic) -> None:
        self._work = work
        self._traffic = traffic

    def done(self) -> bool:
        return bool(self._work.is_completed())

    def wait(self, counted: bool = True) -> None:
        start = time.perf_counter()
        try:
            self._work.wait()
        except RuntimeError as error:
            raise LostContactError(
                f"another rank has ended, or has not joined this operation in time: {error}"
            ) from error
        if counted:
            self._traffic.wait_seconds += time.perf_counter() - start


class _StagedWork:
    """An exchange between device buffers, whose result goes on to `to` in host memory."""

    def __init__(self, bulk: Bulk, to: Tensor, source: Tensor, to_sizes: list[int], sizes: list[int]) -> None:
        self._crossing, self._to = bulk.accelerator.crossing, to
        (sent,) = self._crossing.up([source])
        self._received = sent.new_empty(len(to))
        self._work: Any = dist.all_to_all_single(
            self._received, sent, to_sizes, sizes, group=bulk.group, async_op=True
        )

    def is_completed(self) -> bool:
        return bool(self._work.is_completed())

    def wait(self) -> None:
        self._work.wait()  # NCCL has only the current stream wait, which the copy then follows
        with self._crossing.down([self._received]) as (received,):
            self._to.copy_(received)


class Link:
    """Exchanges start on one thread only, in the same order on all ranks."""

    def __init__(self, group: dist.ProcessGroup, bulk: Bulk | None = None) -> None:
        self._group = group
        self._bulk = bulk
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.traffic = Traffic()

    def start_rows(self, rows: Sequence[Sequence[int]]) -> tuple[Transfer, Tensor]:
        """Sends each rank a row of integers. The tensor will have the row from each."""
        flat = array.array("q", [number for row in rows for number in row])
        sent = torch.frombuffer(flat, dtype=torch.int64).view(self.size, -1)
        received = torch.empty_like(sent)
        return self._start(received, sent, [], [], sent.nbytes - sent.nbytes // self.size), received

    def swap_rows(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        transfer, received = self.start_rows(rows)
        transfer.wait()
        return received.tolist()

    def parcels(self, sizes: Sequence[int] = (), own: Parcels | None = None) -> Parcels:
        """Room for messages of these sizes from the first ranks; this rank's is the one in `own`."""
        return Parcels([*sizes, *[0] * (self.size - len(sizes))], self.rank, own)

    def start(self, sent: Parcels | None, received: Parcels | None, bulk: bool = False) -> Transfer:
        """None stands for empty messages. `bulk` ones are vectors or gradients."""
        sent, received = sent or self.parcels(), received or self.parcels()
        sent_sizes, received_sizes = sent.sizes(), received.sizes()
        sent_sizes[self.rank] = received_sizes[self.rank] = 0
        to, source = from_dlpack(received.remote()), from_dlpack(sent.remote())
        return self._start(to, source, received_sizes, sent_sizes, sum(sent_sizes), bulk)

    def swap(self, messages: Sequence[Any]) -> list[Any]:
        """Sends each rank plain data and tensors, and returns what each sent here."""
        packed = [pack(message) for message in messages]
        sent_sizes = [sum(map(len, pieces)) for pieces in packed]
        sent = torch.cat([piece for pieces in packed for piece in pieces])
        sizes = [size for (size,) in self.swap_rows([[size] for size in sent_sizes])]
        received = sent.new_empty(sum(sizes))
        self._start(received, sent, sizes, sent_sizes, len(sent) - sent_sizes[self.rank]).wait()
        return [unpack(message) for message in received.split(sizes)]

    def _start(
        self, to: Tensor, source: Tensor, to_sizes: list[int], sizes: list[int], sent: int, bulk: bool = False
    ) -> Transfer:
        self.traffic.collectives += 1
        self.traffic.bytes_sent += sent
        if bulk and self._bulk:
            return Transfer(_StagedWork(self._bulk, to, source, to_sizes, sizes), self.traffic)
        work = dist.all_to_all_single(to, source, to_sizes, sizes, group=self._group, async_op=True)
        return Transfer(work, self.traffic)
