"""What every source of data gives: a schema, and samples in chunks of bounded size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class DataError(ValueError):
    """The data cannot be used. The message names the cause, and the file and line where there are any."""


@dataclass(frozen=True)
class Schema:
    """The names of a sample's features, in order."""

    dense: tuple[str, ...]
    sparse: tuple[str, ...]


@dataclass(frozen=True)
class Samples:
    """Encoded samples: each array has one row a sample."""

    labels: NDArray[np.float32]
    dense: NDArray[np.float32]
    ids: NDArray[np.int64]

    @staticmethod
    def empty(count: int, schema: Schema) -> Samples:
        return Samples(
            np.empty(count, np.float32),
            np.empty((count, len(schema.dense)), np.float32),
            np.empty((count, len(schema.sparse)), np.int64),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | NDArray[np.bool_] | NDArray[np.int64]) -> Samples:
        return Samples(self.labels[rows], self.dense[rows], self.ids[rows])

    def __setitem__(self, rows: slice, other: Samples) -> None:
        self.labels[rows], self.dense[rows], self.ids[rows] = other.labels, other.dense, other.ids


Chunk = tuple[Samples, float]
"""Some samples, and roughly what fraction of their source has been read with them."""


class Source(Protocol):
    @property
    def schema(self) -> Schema: ...

    def chunks(self) -> Iterator[Chunk]:
        """Reads from the start. Every pass gives the same samples in the same order."""
