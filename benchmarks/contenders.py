"""hashbag and its peers behind one interface, each in its best set-up.

hashbag gets raw ids. The peers get them already mapped to rows, as int32.
"""

from typing import Any, Protocol

import torch

import hashbag as hb
from benchmarks.workloads import Workload, raw_ids

LR = 0.01


class Contender(Protocol):
    name: str

    def prepare(self, batch: list[torch.Tensor]) -> Any: ...
    def lookup(self, batch: Any) -> Any: ...
    def step(self, batch: Any) -> None: ...


class Hashbag:
    name = "hashbag"

    def __init__(self, workload: Workload, optimizer: str) -> None:
        self.workload = workload
        self.keys = [f"t{t}" for t in range(len(workload.rows))]
        self.tables = hb.EmbeddingBagCollection(
            [hb.EmbeddingBagConfig(name=key, embedding_dim=workload.dim) for key in self.keys]
        )
        self.optimizer = getattr(hb.optim, optimizer)(self.tables, lr=LR)
        self.lengths = workload.bag_lengths()
        self.gradient = workload.gradient()

    def fill(self) -> "Hashbag":
        """In shuffled order, so that no batch finds its rows side by side."""
        generator = torch.Generator().manual_seed(0)
        values = torch.empty(65536, self.workload.dim).uniform_(-0.01, 0.01, generator=generator)
        for key, rows in zip(self.keys, self.workload.rows, strict=True):
            for chunk in torch.randperm(rows, generator=generator).split(len(values)):
                self.tables.table(key).write(raw_ids(chunk), values[: len(chunk)])
        return self

    def prepare(self, batch: list[torch.Tensor]) -> hb.KeyedJaggedTensor:
        return hb.KeyedJaggedTensor(self.keys, raw_ids(torch.cat(batch)), lengths=self.lengths)

    def lookup(self, batch: hb.KeyedJaggedTensor) -> torch.Tensor:
        return self.tables(batch).values()

    def step(self, batch: hb.KeyedJaggedTensor) -> None:
        self.lookup(batch).backward(self.gradient)
        self.optimizer.step()


class Fbgemm:
    name = "FBGEMM"

    def __init__(self, workload: Workload, optimizer: str) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        kind = {"SGD": "EXACT_SGD", "Adagrad": "EXACT_ADAGRAD", "RowwiseAdagrad": "EXACT_ROWWISE_ADAGRAD"}
        self.tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [
                (rows, workload.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
                for rows in workload.rows
            ],
            optimizer=ops.OptimType[kind[optimizer]],
            learning_rate=LR,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
            embedding_table_index_type=torch.int32,
            embedding_table_offset_type=torch.int32,
            device="cpu",
        )
        self.offsets = torch.nn.functional.pad(workload.bag_lengths().cumsum(0), (1, 0)).int()
        self.gradient = workload.gradient()

    def prepare(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(batch).int()

    def lookup(self, batch: torch.Tensor) -> torch.Tensor:
        return self.tables(batch, self.offsets)

    def step(self, batch: torch.Tensor) -> None:
        self.lookup(batch).backward(self.gradient)


class PlainTorch:
    """One `EmbeddingBag` a table. Its outputs are not joined, which spares it a copy that a model makes."""

    name = "PyTorch"

    def __init__(self, workload: Workload, optimizer: str) -> None:
        self.tables = [
            torch.nn.EmbeddingBag.from_pretrained(
                torch.empty(rows, workload.dim).fill_(0.01),
                freeze=False,
                mode="sum",
                sparse=True,
                include_last_offset=True,
            )
            for rows in workload.rows
        ]
        kind = {"SGD": torch.optim.SGD, "Adagrad": torch.optim.Adagrad, "Adam": torch.optim.SparseAdam}
        self.optimizer = kind[optimizer]([table.weight for table in self.tables], lr=LR)
        self.offsets = [torch.arange(workload.batch + 1, dtype=torch.int32) * n for n in workload.lengths]
        self.gradients = [part.contiguous() for part in workload.gradient().split(workload.dim, dim=1)]

    def prepare(self, batch: list[torch.Tensor]) -> list[torch.Tensor]:
        return [rows.int() for rows in batch]

    def lookup(self, batch: list[torch.Tensor]) -> list[torch.Tensor]:
        return [table(*inputs) for table, *inputs in zip(self.tables, batch, self.offsets, strict=True)]

    def step(self, batch: list[torch.Tensor]) -> None:
        torch.autograd.backward(self.lookup(batch), self.gradients)
        self.optimizer.step()
        self.optimizer.zero_grad()
