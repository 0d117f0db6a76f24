"""Types of the native module built from cpp/bindings/features.cpp."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

class Fault(enum.Enum):
    LABEL = 0
    NUMBER = 1
    LINE_BREAK = 2

class BadCell:
    row: int
    column: int
    fault: Fault

class Encoded:
    samples: int
    bad_cell: BadCell | None

def encode(
    schema: object,
    array: object,
    label_column: int,
    dense_columns: Sequence[int],
    sparse_columns: Sequence[int],
    labels: NDArray[np.float32],
    dense: NDArray[np.float32],
    ids: NDArray[np.int64],
    threads: int,
) -> Encoded: ...
def generate_clicks(
    seed: int,
    first: int,
    labels: NDArray[np.float32],
    dense: NDArray[np.float32],
    ids: NDArray[np.int64],
    threads: int,
) -> None: ...
def mark_held_out(first: int, fraction: float, out: NDArray[np.bool_]) -> None: ...
def auc(scores: NDArray[np.float32], labels: NDArray[np.float32]) -> float | None: ...
def log_loss(logits: NDArray[np.float32], labels: NDArray[np.float32]) -> float | None: ...
