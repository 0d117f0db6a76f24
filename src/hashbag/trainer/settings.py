"""The settings of a training run, with their defaults. The command line reads them without loading torch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path
from typing import Any


class TableOptimizer(str, Enum):
    SGD = "sgd"
    ADAGRAD = "adagrad"
    ROWWISE_ADAGRAD = "rowwise-adagrad"
    ADAM = "adam"
    ROWWISE_ADAM = "rowwise-adam"


class RowFormat(str, Enum):
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"


class Eviction(str, Enum):
    LRU = "lru"
    LFU = "lfu"


@dataclass(frozen=True)
class Output:
    folder: Path | None = None
    every: int = 1000
    """Steps between checkpoints."""
    overwrite: bool = False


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
    dtype: RowFormat = RowFormat.FP32
    admit_after: int | None = None
    max_rows: int | None = None
    evict: Eviction | None = None
    ttl_steps: int | None = None
    device: str = "cpu"
    placement: str | None = None
    cache_bytes: int | None = None

    def plain(self) -> dict[str, Any]:
        return {
            name: value.value if isinstance(value, Enum) else value for name, value in asdict(self).items()
        }
