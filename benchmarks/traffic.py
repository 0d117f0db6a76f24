"""Counts the bytes that two ranks send, against payloads worked out without the engine."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import hashbag as hb
from benchmarks.contenders import Hashbag
from benchmarks.launch import on_ranks
from benchmarks.speed import Result, one_pass
from benchmarks.workloads import Workload, raw_ids

RANKS = 2
STEPS = 5
ID_BYTES = 8


def sent(workload: Workload, _rounds: int) -> Iterator[Result]:
    """Megabytes a step, over both ranks. `smaller` takes the smaller payload of each table.

    `pooled` counts each distinct id once, which is too little to tell the owner which bags hold it. The last
    column counts it at every occurrence instead. `loopback` includes TCP, and any other program's traffic.
    """
    workload = workload.shortened(STEPS)
    ours, loopback = on_ranks(RANKS, _counted, workload)[0]
    payloads = np.array(
        [
            [[_payloads(workload, rows, rank) for rows in batch] for batch in workload.batches(rank)]
            for rank in range(RANKS)
        ]
    )
    rows, pooled, repeated = payloads.sum(axis=0).mean(axis=0).T / 1e6  # each by table
    smaller = np.minimum(rows, pooled).sum()
    yield {
        "workload": workload.name,
        "rows": rows.sum(),
        "pooled": pooled.sum(),
        "smaller": smaller,
        "hashbag": ours,
        "loopback": loopback,
        "hashbag / smaller": ours / smaller,
        "with every occurrence": ours / np.minimum(rows, repeated).sum(),
    }


def _counted(workload: Workload) -> list[float]:
    """Megabytes a step, by hashbag's counter and by the interface's."""
    ours = Hashbag(workload, "RowwiseAdagrad")
    batches = [ours.prepare(batch) for batch in workload.batches(dist.get_rank())]

    def counters() -> np.ndarray:
        by_hashbag = hb.stats(ours.tables)["bytes_sent"]
        by_interface = int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())
        dist.barrier()  # no rank goes on before all have read
        return np.array([by_hashbag, by_interface])

    before = counters()
    one_pass(ours.step, batches)
    return ((counters() - before) / len(batches) / 1e6).tolist()


def _payloads(workload: Workload, rows: torch.Tensor, rank: int) -> tuple[int, int, int]:
    """Bytes for one table of a rank's batch: by rows, pooled, and pooled with an id for every occurrence."""
    bags = raw_ids(rows).numpy().view(np.uint64).reshape(workload.batch, -1)
    owners = _mix64(bags) % RANKS
    foreign = bags[owners != rank]
    distinct = len(np.unique(foreign))
    partial_bags = sum((owners == other).any(axis=1).sum() for other in range(RANKS) if other != rank)
    both_ways = 2 * 4 * workload.dim
    return (
        distinct * (ID_BYTES + both_ways),
        distinct * ID_BYTES + partial_bags * both_ways,
        len(foreign) * ID_BYTES + partial_bags * both_ways,
    )


def _mix64(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
