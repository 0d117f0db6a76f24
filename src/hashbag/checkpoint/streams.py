"""Writes and reads many parts on a few threads, through a few reused buffers."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hashbag.checkpoint import parts
from hashbag.checkpoint.columns import Source
from hashbag.checkpoint.records import Part, Piece

PART_BYTES = 1 << 25
_LEAST_ROWS = 8  # that the engine exports at once
_ALIGNMENT = 64
_WRITERS = 4
_READERS = 3

Fill = Callable[[dict[str, Tensor]], tuple[int, bool]]
"""Fills the first rows of these columns. Returns their number, and whether more may follow."""


class Writer:
    """All parts are synced once its block has ended. If the block raises, no thread is left writing."""

    def __init__(self, folder: Path, prefix: str, writer: int | str) -> None:
        self._paths = (folder / f"{prefix}-{writer}-{number}.safetensors" for number in itertools.count())
        self._pool = ThreadPoolExecutor(_WRITERS, "hashbag-write")
        self._busy: collections.deque[tuple[Future[Part], list[Part], parts.Bytes | None]] = (
            collections.deque()
        )
        self._idle: list[parts.Bytes] = []

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            while kind is None and self._busy:
                self._finish_oldest()
        finally:
            self._pool.shutdown(cancel_futures=True)

    def rows(self, columns: list[Piece], fill: Fill, shard: str | None = None) -> list[Part]:
        """Writes all that `fill` gives. The list is complete once the block has ended."""
        row_bytes = sum(map(parts.size, columns))
        room = max(PART_BYTES // row_bytes, _LEAST_ROWS)
        written: list[Part] = []
        more = True
        while more:
            while self._busy and self._busy[0][0].done():
                self._finish_oldest()
            memory = _fit(self._idle, max(PART_BYTES, room * row_bytes) + _ALIGNMENT * len(columns))
            tensors = _carve(memory, columns, room)
            count, more = fill(tensors)
            if count:
                self.part({name: t[:count] for name, t in tensors.items()}, count, written, shard, memory)
            else:
                self._idle.append(memory)
        return written

    def part(
        self,
        tensors: dict[str, Tensor],
        rows: int,
        written: list[Part],
        shard: str | None = None,
        memory: parts.Bytes | None = None,
    ) -> None:
        """Its record is added to `written` when it is done."""
        future = self._pool.submit(parts.write, next(self._paths), tensors, rows, shard)
        self._busy.append((future, written, memory))
        if len(self._busy) > _WRITERS:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        future, written, memory = self._busy.popleft()
        written.append(future.result())
        if memory is not None:
            self._idle.append(memory)


def copying(batches: Iterable[dict[str, Tensor]]) -> Fill:
    """Packs batches of rows of any sizes into whole parts."""
    rest, batch = iter(batches), None

    def fill(columns: dict[str, Tensor]) -> tuple[int, bool]:
        nonlocal batch
        count, room = 0, _length(columns)
        while count < room:
            if (batch := batch if batch and _length(batch) else next(rest, None)) is None:
                return count, False
            taken = min(room - count, _length(batch))
            for name, column in columns.items():
                column[count : count + taken] = batch[name][:taken]
            batch, count = {name: column[taken:] for name, column in batch.items()}, count + taken
        return count, True

    return fill


def read(folder: Path, sources: Iterable[Source]) -> Iterator[dict[str, Tensor]]:
    """Each part's checked tensors, in order. They last until the next part is asked for."""
    ahead: collections.deque[tuple[Future[dict[str, Tensor]], parts.Bytes]] = collections.deque()
    idle: list[parts.Bytes] = []
    rest = iter(sources)
    with ThreadPoolExecutor(_READERS, "hashbag-read") as pool:
        while True:
            for part, pieces in itertools.islice(rest, _READERS + 1 - len(ahead)):
                memory = _fit(idle, part.bytes)
                ahead.append((pool.submit(parts.read, folder, part, pieces, memory), memory))
            if not ahead:
                return
            future, memory = ahead.popleft()
            yield future.result()
            idle.append(memory)


def _fit(idle: list[parts.Bytes], size: int) -> parts.Bytes:
    if idle and len(memory := idle.pop()) >= size:
        return memory
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :]


def _carve(memory: parts.Bytes, columns: list[Piece], rows: int) -> dict[str, Tensor]:
    tensors, at = {}, 0
    for column in columns:
        size = rows * parts.size(column)
        flat = torch.from_numpy(memory[at : at + size]).view(parts.DTYPES[column.dtype])
        tensors[column.name] = flat.view(rows, *column.shape)
        at += size + -size % _ALIGNMENT
    return tensors


def _length(columns: dict[str, Tensor]) -> int:
    return len(next(iter(columns.values())))
