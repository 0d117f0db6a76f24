"""hashbag and its peers behind one interface, each in its best set-up.

hashbag gets raw ids. The peers get them already mapped to rows, as int32.
"""

import math
from typing import Any, Protocol

import torch
import torch.distributed as dist

import hashbag as hb
from benchmarks.workloads import Workload, raw_ids

LR = 0.01


class Contender(Protocol):
    name: str

    def prepare(self, batch: list[torch.Tensor]) -> Any: ...
    def lookup(self, batch: Any) -> Any: ...
    def step(self, batch: Any) -> None: ...


class Hashbag:
    """In a process group, the tables are sharded over the memory ranks, or without any over the trainers."""

    name = "hashbag"

    def __init__(
        self, workload: Workload, optimizer: str, memory_ranks: int = 0, cache_bytes: int = 0, **config: Any
    ) -> None:
        self.workload = workload
        self.keys = workload.table_names()
        config |= {"placement": "remote"} if memory_ranks else {}
        self.tables = hb.EmbeddingBagCollection(
            [hb.EmbeddingBagConfig(name=key, embedding_dim=workload.dim, **config) for key in self.keys],
            cache_bytes=cache_bytes,
        )
        self.rank, self.trainers = 0, 1
        if dist.is_initialized():
            hb.distribute(self.tables, memory_ranks)
            self.rank, self.trainers = dist.get_rank(), dist.get_world_size() - memory_ranks
        self.optimizer = getattr(hb.optim, optimizer)(self.tables, lr=LR)
        self.lengths = workload.bag_lengths()
        self.gradient = workload.gradient()

    def fill(self) -> "Hashbag":
        """In shuffled order, so that no batch finds its rows side by side. Each trainer writes a share."""
        generator = torch.Generator().manual_seed(self.rank)
        values = torch.empty(65536, self.workload.dim).uniform_(-0.01, 0.01, generator=generator)
        for key, rows in zip(self.keys, self.workload.rows, strict=True):
            share = torch.arange(rows)[self.rank :: self.trainers]
            share = share[torch.randperm(len(share), generator=generator)]
            writes = math.ceil(rows / (self.trainers * len(values)))  # as many on every trainer
            for chunk in share.tensor_split(writes):
                self.tables.table(key).write(raw_ids(chunk), values[: len(chunk)])
        return self

    def prepare(self, batch: list[torch.Tensor]) -> hb.KeyedJaggedTensor:
        return hb.KeyedJaggedTensor(self.keys, raw_ids(torch.cat(batch)), lengths=self.lengths)

    def lookup(self, batch: hb.KeyedJaggedTensor) -> torch.Tensor:
        return self.tables(batch).values()

    def step(self, batch: hb.KeyedJaggedTensor) -> None:
        self.lookup(batch).backward(self.gradient)
        self.optimizer.step()


def _fbgemm_options(optimizer: str) -> dict[str, Any]:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    kind = {"SGD": "EXACT_SGD", "Adagrad": "EXACT_ADAGRAD", "RowwiseAdagrad": "EXACT_ROWWISE_ADAGRAD"}
    return {
        "optimizer": ops.OptimType[kind[optimizer]],
        "learning_rate": LR,
        "bounds_check_mode": ops.BoundsCheckMode.NONE,
        "embedding_table_index_type": torch.int32,
        "embedding_table_offset_type": torch.int32,
    }


class Fbgemm:
    name = "FBGEMM"

    def __init__(self, workload: Workload, optimizer: str) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        self.tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [
                (rows, workload.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
                for rows in workload.rows
            ],
            device="cpu",
            **_fbgemm_options(optimizer),
        )
        self.offsets = torch.nn.functional.pad(workload.bag_lengths().cumsum(0), (1, 0)).int()
        self.gradient = workload.gradient()

    def prepare(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(batch).int()

    def lookup(self, batch: torch.Tensor) -> torch.Tensor:
        return self.tables(batch, self.offsets)

    def step(self, batch: torch.Tensor) -> None:
        self.lookup(batch).backward(self.gradient)


class ManagedCollisions(Fbgemm):
    """TorchRec's way to take raw ids: its managed collision module, with LRU eviction, feeding FBGEMM.

    The rows of evicted ids are not reset, which spares it some work.
    """

    def __init__(self, workload: Workload, optimizer: str) -> None:
        from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

        super().__init__(workload, optimizer)
        (rows,) = workload.rows
        self.mapper = MCHManagedCollisionModule(
            rows, torch.device("cpu"), LRU_EvictionPolicy(), eviction_interval=100
        )
        self.lengths = workload.bag_lengths()

    def prepare(self, batch: list[torch.Tensor]) -> Any:
        import torchrec

        return {"ids": torchrec.JaggedTensor(raw_ids(batch[0]) & (2**62 - 1), lengths=self.lengths)}

    def lookup(self, batch: Any) -> torch.Tensor:
        return super().lookup(self.mapper(batch)["ids"].values().int())


class TorchRec:
    """`DistributedModelParallel` with FBGEMM's fused kernel. On the CPU it cannot shard bags by row."""

    name = "TorchRec"

    def __init__(self, workload: Workload, optimizer: str) -> None:
        import torchrec
        from torchrec.distributed import DistributedModelParallel
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
        from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
        from torchrec.distributed.types import ShardingPlan

        self.keys = workload.table_names()
        configs = [
            torchrec.EmbeddingBagConfig(rows, workload.dim, name=key, feature_names=[key])
            for key, rows in zip(self.keys, workload.rows, strict=True)
        ]
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        sharder = EmbeddingBagCollectionSharder(fused_params=_fbgemm_options(optimizer))
        owners = zip(self.keys, _balanced_owners(workload, dist.get_world_size()), strict=True)
        places = {key: table_wise(owner, compute_kernel="fused") for key, owner in owners}
        plan = construct_module_sharding_plan(tables, places, sharder, device_type="cpu")
        self.tables = DistributedModelParallel(tables, plan=ShardingPlan({"": plan}), sharders=[sharder])
        self.lengths = workload.bag_lengths()
        self.gradient = workload.gradient()

    def prepare(self, batch: list[torch.Tensor]) -> Any:
        import torchrec

        return torchrec.KeyedJaggedTensor.from_lengths_sync(self.keys, torch.cat(batch).int(), self.lengths)

    def lookup(self, batch: Any) -> torch.Tensor:
        return self.tables(batch).wait().values()

    def step(self, batch: Any) -> None:
        self.lookup(batch).backward(self.gradient)


def _balanced_owners(workload: Workload, ranks: int) -> list[int]:
    """Gives each table, the costliest first, to the rank that has the fewest bytes to move so far."""
    costs = [workload.floor_bytes([rows], state_bytes=4) for rows in workload.shortened(1).batches()[0]]
    owners, loads = [0] * len(costs), [0] * ranks
    for table in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        owners[table] = loads.index(min(loads))
        loads[owners[table]] += costs[table]
    return owners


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
