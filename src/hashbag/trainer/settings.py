"""The settings of a training run, with their defaults. The command line reads them without loading torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path


class TableOptimizer(str, Enum):
    SGD = "sgd"
    ADAGRAD = "adagrad"
    ROWWISE_ADAGRAD = "rowwise-adagrad"
    ADAM = "adam"
    ROWWISE_ADAM = "rowwise-adam"


@dataclass(frozen=True)
class Inputs:
    files: Sequence[Path] = ()
    """With none, the data is synthetic."""
    eval_files: Sequence[Path] = ()
    eval_fraction: float = 0.2
    samples: int = 100_000
    """Of synthetic data."""


@dataclass(frozen=True)
class Settings:
    # Click models overfit their rare ids from the second pass on.
    epochs: int = 1
    batch_size: int | None = None
    """None chooses by the amount of data."""
    dim: int = 16
    dense_lr: float = 0.01
    optimizer: TableOptimizer = TableOptimizer.ROWWISE_ADAGRAD
    table_lr: float | None = None
    """None takes a rate that suits the optimizer."""
    seed: int = 0
