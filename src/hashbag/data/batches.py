"""From a source to batches: the held-out split, windows of bounded size, and the shuffle."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

import hashbag as hb
from hashbag import _features
from hashbag.data.samples import Chunk, Samples, Schema, Source

WINDOW_SAMPLES = 1 << 18


@dataclass(frozen=True)
class Batch:
    dense: torch.Tensor
    sparse: hb.KeyedJaggedTensor
    labels: torch.Tensor
    whole_size: int
    """The samples in all shares of the batch together."""


@dataclass(frozen=True)
class Split:
    """The samples of a source that are held out, or the others, by a hash of each one's number."""

    source: Source
    fraction: float
    held_out: bool

    @property
    def schema(self) -> Schema:
        return self.source.schema

    def chunks(self) -> Iterator[Chunk]:
        first = 0
        for samples, progress in self.source.chunks():
            marks = np.empty(len(samples), np.bool_)
            _features.mark_held_out(first, self.fraction, marks)
            first += len(samples)
            yield samples[marks == self.held_out], progress


def windows(source: Source, size: int) -> Iterator[Chunk]:
    """Regroups a source into chunks of `size` samples, so that how it was stored cannot change a result.

    Each window overwrites the one before.
    """
    window, filled = Samples.empty(size, source.schema), 0
    for samples, progress in source.chunks():
        while len(samples):
            count = min(size - filled, len(samples))
            window[filled : filled + count] = samples[:count]
            samples, filled = samples[count:], filled + count
            if filled == size:
                yield window, progress
                filled = 0
    if filled:
        yield window[:filled], 1.0


def batches(
    source: Source,
    batch_size: int | None,
    shuffle: np.random.Generator | None = None,
    share: int = 0,
    shares: int = 1,
) -> Iterator[tuple[Batch, float]]:
    """One pass over a source, with the fraction done after each batch.

    A window is cut into batches of nearly equal size, since a last batch of a few samples would end training
    on a noisy step. Without a `batch_size`, the first window chooses one.

    Each batch is cut in turn into `shares` of nearly equal size, of which only `share` is given, even if it
    is empty. So readers with equal generators take the same steps as one reader, whatever their number.
    """
    done = 0.0
    for window, progress in windows(source, WINDOW_SAMPLES):
        batch_size = batch_size or default_batch_size(len(window))
        order = shuffle.permutation(len(window)) if shuffle else np.arange(len(window))
        count = -(-len(window) // batch_size)
        for number in range(count):
            rows = _part(order, number, count)
            batch = _to_batch(window[_part(rows, share, shares)], source.schema, len(rows))
            yield batch, done + (progress - done) * (number + 1) / count
        done = progress


def default_batch_size(samples: int) -> int:
    """Small data needs small batches to get enough steps from one pass; large data needs speed."""
    return min(max(samples // 128, 8), 2048)


def _part(rows: NDArray[np.int64], number: int, count: int) -> NDArray[np.int64]:
    return rows[number * len(rows) // count : (number + 1) * len(rows) // count]


def _to_batch(samples: Samples, schema: Schema, whole_size: int) -> Batch:
    values = torch.from_numpy(samples.ids.T.ravel())
    lengths = torch.ones(len(values), dtype=torch.int32)
    sparse = hb.KeyedJaggedTensor(keys=list(schema.sparse), values=values, lengths=lengths)
    return Batch(torch.from_numpy(samples.dense), sparse, torch.from_numpy(samples.labels), whole_size)
