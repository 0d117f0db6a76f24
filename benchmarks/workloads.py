"""The benchmark's tables and batches."""

import dataclasses

import numpy as np
import torch

KAGGLE_ROWS = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
_LARGE = 40_000_000
DCN_ROWS = (
    *(_LARGE, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, _LARGE, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, _LARGE, _LARGE, _LARGE, 590152, 12973, 108, 36),
)
DCN_LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)

SKEW = 1.05
_RAW_ID_FACTOR = -0x4B47D0C9C3F5A8E3  # odd, so distinct rows give distinct ids
_SCATTER = 2_654_435_761  # a prime above every row count, so distinct ranks give distinct rows


def raw_ids(rows: torch.Tensor) -> torch.Tensor:
    return rows * _RAW_ID_FACTOR


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    rows: tuple[int, ...]
    dim: int
    lengths: tuple[int, ...]
    batch: int
    skewed: bool = True
    batch_count: int = 30

    def capped(self, most_rows: int) -> "Workload":
        return dataclasses.replace(self, rows=tuple(min(rows, most_rows) for rows in self.rows))

    def shortened(self, batch_count: int) -> "Workload":
        return dataclasses.replace(self, batch_count=batch_count)

    def batches(self, rank: int = 0) -> list[list[torch.Tensor]]:
        """For each of a rank's batches and each table, the rows that it reads."""
        rng = np.random.default_rng(rank)
        tables = list(zip(self.rows, self.lengths, strict=True))
        return [
            [self._draw(rng, rows, self.batch * n) for rows, n in tables] for _ in range(self.batch_count)
        ]

    def table_names(self) -> list[str]:
        return [f"t{t}" for t in range(len(self.rows))]

    def bag_lengths(self) -> torch.Tensor:
        return torch.tensor(self.lengths, dtype=torch.int32).repeat_interleave(self.batch)

    def gradient(self) -> torch.Tensor:
        return torch.randn(self.batch, self.dim * len(self.rows), generator=torch.Generator().manual_seed(0))

    def floor_bytes(self, batch: list[torch.Tensor], state_bytes: int) -> int:
        """What a step must move: the ids, an index line and a row for each distinct id, the pooled vectors
        and their gradients, and each distinct row with its state, read and written."""
        ids, distinct = sum(len(rows) for rows in batch), sum(len(rows.unique()) for rows in batch)
        row, bags = 4 * self.dim, self.batch * len(batch)
        return 8 * ids + distinct * (64 + row) + 2 * bags * row + 2 * distinct * (row + state_bytes)

    def _draw(self, rng: np.random.Generator, rows: int, count: int) -> torch.Tensor:
        if not self.skewed:
            return torch.from_numpy(rng.integers(rows, size=count))
        # The inverse of the power law's distribution function on [1, rows + 1).
        ranks = (1 + rng.random(count) * ((rows + 1) ** (1 - SKEW) - 1)) ** (1 / (1 - SKEW))
        return torch.from_numpy(np.minimum(ranks.astype(np.int64) - 1, rows - 1) * _SCATTER % rows)


WORKLOADS = (
    Workload("criteo", KAGGLE_ROWS, 16, (1,) * 26, 4096),
    Workload("criteo-small", KAGGLE_ROWS, 16, (1,) * 26, 128, batch_count=500),
    Workload("multihot", DCN_ROWS, 128, DCN_LENGTHS, 2048).capped(1_000_000),
    Workload("uniform", (500_000,) * 16, 64, (40,) * 16, 1024, skewed=False),
    Workload("wide", (100_000,) * 200, 16, (4,) * 200, 1024),
)
CRITEO, CRITEO_SMALL, MULTIHOT, UNIFORM, WIDE = WORKLOADS
LARGE = (CRITEO, MULTIHOT, UNIFORM, WIDE)
STREAM = Workload("stream", (10**9,), 32, (16,), 4096, batch_count=100)
ONE_TABLE = (
    Workload("one-table-skewed", (30_000_000,), 16, (26,), 4096),
    Workload("one-table-uniform", (8_000_000,), 64, (40,), 16384, skewed=False),
)
