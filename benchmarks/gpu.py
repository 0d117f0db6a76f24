"""A training step on a GPU, against plain PyTorch in the same run. Without a GPU it yields nothing."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import hashbag as hb
from benchmarks.contenders import LR
from benchmarks.speed import Result
from benchmarks.workloads import CRITEO, MULTIHOT, Workload, raw_ids

UNPOOLED = (
    Workload("unpooled", (1_677_721,) * 10, 128, (1,) * 10, 104_857),
    Workload("unpooled-large", (26_843_545,) * 10, 128, (1,) * 10, 104_857),
)
WORKLOADS = (*UNPOOLED, MULTIHOT, CRITEO)
_TORCHS = {"SGD": torch.optim.SGD, "Adagrad": torch.optim.Adagrad, "Adam": torch.optim.SparseAdam}


@dataclasses.dataclass(frozen=True)
class Case:
    optimizer: str
    target: str
    placement: str = "device"
    """With "cached", the tables are on the host and the cache holds all rows that the run touches."""


CASES = {
    "unpooled": (Case("SGD", "0.80 ms"), Case("Adam", "1.09 ms")),
    "unpooled-large": (Case("SGD", "2.0 ms", "cached"),),
    "multihot": (Case("SGD", "5 times"), Case("Adagrad", "5 times"), Case("SGD", "", "host")),
    "criteo": (Case("SGD", "5 times"), Case("Adagrad", "5 times"), Case("SGD", "", "host")),
}
Batches = list[list[torch.Tensor]]


class Ours:
    """Tables off the GPU get their ids on the host, through `hb.prefetch`."""

    def __init__(self, workload: Workload, case: Case, batches: Batches, device: torch.device) -> None:
        self.pooled, self.resident = workload.name not in _unpooled_names(), case.placement == "device"
        keys, dim, lengths = workload.table_names(), workload.dim, workload.bag_lengths()
        self.batches = [hb.KeyedJaggedTensor(keys, raw_ids(torch.cat(b)), lengths=lengths) for b in batches]
        configs = [
            hb.EmbeddingBagConfig(rows, dim, key)
            if self.resident
            else hb.EmbeddingBagConfig(None, dim, key, placement="host")
            for key, rows in zip(keys, workload.rows, strict=True)
        ]
        cache_bytes = None
        if case.placement == "cached":
            touched = sum(len(torch.cat(of_table).unique()) for of_table in zip(*batches, strict=True))
            cache_bytes = int(1.25 * touched * (4 * dim + 32)) + (1 << 20)
        self.tables = hb.EmbeddingBagCollection(configs, device=device, cache_bytes=cache_bytes)
        self.optimizer = getattr(hb.optim, case.optimizer)(self.tables, lr=LR)
        if case.placement != "cached":
            self._fill(workload)
        if self.resident:
            self.batches = [batch.to(device) for batch in self.batches]
        self.gradients = [workload.gradient().to(device)] if self.pooled else _by_table(workload, device)

    def _fill(self, workload: Workload) -> None:
        """In shuffled order, so that no batch finds its rows side by side."""
        values = torch.empty(1 << 18, workload.dim).uniform_(-0.01, 0.01)
        for key, rows in zip(workload.table_names(), workload.rows, strict=True):
            for chunk in torch.randperm(rows).split(len(values)):
                self.tables.table(key).write(raw_ids(chunk), values[: len(chunk)])

    def step(self, batch: hb.KeyedJaggedTensor) -> None:
        outputs = [self.tables(batch)] if self.pooled else self.tables.unpooled(batch).values()
        torch.autograd.backward([output.values() for output in outputs], self.gradients)
        self.optimizer.step()

    def one_pass(self) -> None:
        for batch in self.batches if self.resident else hb.prefetch(self.tables, self.batches):
            self.step(batch)

    def captured(self) -> Callable[[], None]:
        """A pass that copies each batch's ids to where one graph reads them."""
        first = self.batches[0]
        static = hb.KeyedJaggedTensor(
            first.keys(),
            first.values().clone(),
            lengths=first.lengths(),
            length_per_key=first.length_per_key_or_none(),
        )
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step(static)

        def one_pass() -> None:
            for batch in self.batches:
                static.values().copy_(batch.values())
                graph.replay()

        return one_pass


class Plain:
    """One sparse module a table, on ids mapped to the rows that it has. Its outputs are not joined."""

    def __init__(self, workload: Workload, case: Case, batches: Batches, device: torch.device) -> None:
        sizes = workload.rows
        if case.placement == "cached":  # whole, the tables would not fit
            mapped = [torch.stack(rows).unique(return_inverse=True) for rows in zip(*batches, strict=True)]
            sizes = tuple(len(touched) for touched, _ in mapped)
            batches = [list(rows) for rows in zip(*(inverse for _, inverse in mapped), strict=True)]
        self.extras: list[tuple[torch.Tensor, ...]] = [()] * len(sizes)
        options: dict[str, Any] = {"sparse": True, "device": device}
        kind: type[torch.nn.Module] = torch.nn.Embedding
        if workload.name not in _unpooled_names():
            kind, options = torch.nn.EmbeddingBag, options | {"mode": "sum"}
            self.extras = [((torch.arange(workload.batch) * n).int().to(device),) for n in workload.lengths]
        self.tables = [kind(rows, workload.dim, **options) for rows in sizes]
        self.optimizer = _TORCHS[case.optimizer]([table.weight for table in self.tables], lr=LR)
        self.batches = [[rows.int().to(device) for rows in batch] for batch in batches]
        self.gradients = _by_table(workload, device)

    def one_pass(self) -> None:
        for batch in self.batches:
            inputs = zip(self.tables, batch, self.extras, strict=True)
            torch.autograd.backward([table(rows, *extra) for table, rows, extra in inputs], self.gradients)
            self.optimizer.step()
            self.optimizer.zero_grad()


def _unpooled_names() -> list[str]:
    return [workload.name for workload in UNPOOLED]


def _by_table(workload: Workload, device: torch.device) -> list[torch.Tensor]:
    return [part.contiguous().to(device) for part in workload.gradient().split(workload.dim, dim=1)]


def _step_ms(one_pass: Callable[[], None], steps: int, device: torch.device) -> float:
    """The mean of a pass, since its steps overlap."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    one_pass()
    wait()
    return 1e3 * (time.perf_counter() - start) / steps


def step(workload: Workload, rounds: int, device: torch.device | None = None) -> Iterator[Result]:
    if device is None and not torch.cuda.is_available():
        return
    device, batches = device or torch.device("cuda"), workload.batches()
    for case in CASES[workload.name]:
        yield _race(workload, case, batches, rounds, device)
        torch.cuda.empty_cache()


def _race(workload: Workload, case: Case, batches: Batches, rounds: int, device: torch.device) -> Result:
    ours, plain = (kind(workload, case, batches, device) for kind in (Ours, Plain))
    passes = {"hashbag": ours.one_pass, "PyTorch": plain.one_pass}
    cold, _ = (_step_ms(one_pass, len(batches), device) for one_pass in passes.values())
    if ours.resident and device.type == "cuda":
        passes["in a graph"] = ours.captured()
    times = [
        [_step_ms(one_pass, len(batches), device) for one_pass in passes.values()] for _ in range(rounds)
    ]
    ms = dict(zip(passes, map(statistics.median, zip(*times, strict=True)), strict=True))
    return {
        "workload": workload.name,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "optimizer": case.optimizer,
        "tables": case.placement,
        "first pass": cold,
        **ms,
        "speed-up": ms["PyTorch"] / ms["hashbag"],
        "target": case.target,
    }
