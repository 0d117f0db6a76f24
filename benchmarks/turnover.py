"""An endless stream of new ids through a table of bounded size: its speed, and its memory."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.contenders import Contender, Hashbag, ManagedCollisions
from benchmarks.memory import status
from benchmarks.speed import THREADS, Result, one_pass
from benchmarks.workloads import Workload

ROWS = 1_000_000
TURNS = 16  # of 100 batches each, which makes 105 M ids
POLICIES: dict[str, dict[str, Any]] = {
    "admit_after=2, LRU": {"admit_after": 2, "max_rows": ROWS, "evict": "lru"},
    "admit_after=2, LFU": {"admit_after": 2, "max_rows": ROWS, "evict": "lfu"},
    "LRU": {"max_rows": ROWS, "evict": "lru"},
    "LFU": {"max_rows": ROWS, "evict": "lfu"},
    "ttl_steps=50": {"ttl_steps": 50},
}


def speed(workload: Workload, _rounds: int) -> Iterator[Result]:
    """Mean nanoseconds an id, so that the pauses of scans and sweeps count. Turns alternate the thread count.

    `no policy` is the same table on the same stream, and grows without bound. `no new ids` has the stream
    folded into 1 M rows that all exist.
    """
    small = dataclasses.replace(workload, rows=(ROWS,))
    contenders: dict[str, Contender] = {
        **{name: Hashbag(workload, "RowwiseAdagrad", **policy) for name, policy in POLICIES.items()},
        "no policy": Hashbag(workload, "RowwiseAdagrad"),
        "no new ids": Hashbag(small, "RowwiseAdagrad").fill(),
        "TorchRec": ManagedCollisions(small, "RowwiseAdagrad"),
    }
    times = defaultdict(list)
    for turn, threads in zip(range(TURNS), itertools.cycle(THREADS)):
        torch.set_num_threads(threads)
        batches = workload.batches(turn)
        for name, contender in contenders.items():
            inputs = [[rows % ROWS] for (rows,) in batches] if name == "no new ids" else batches
            times[threads, name] += one_pass(contender.step, [contender.prepare(batch) for batch in inputs])
    ids = workload.batch * workload.lengths[0]
    for threads in THREADS:
        ns = {name: 1e6 * sum(times[threads, name]) / len(times[threads, name]) / ids for name in contenders}
        for name in contenders:
            ratios = {f"over {base}": ns[name] / ns[base] for base in ("no policy", "no new ids")}
            yield {
                "table": name,
                "threads": threads,
                "ns an id": ns[name],
                **ratios,
                "speed-up": ns["TorchRec"] / ns[name],
            }


def memory(workload: Workload, _rounds: int) -> Iterator[Result]:
    """The process's resident memory as the stream goes by, under the first policy."""
    ours = Hashbag(workload, "RowwiseAdagrad", **next(iter(POLICIES.values())))
    for turn in range(TURNS):
        one_pass(ours.step, map(ours.prepare, workload.batches(turn)))
        if turn % 4 == 3:
            stats = ours.tables.table(ours.keys[0]).stats()
            yield {
                "M ids": round(
                    (turn + 1) * workload.batch_count * workload.batch * workload.lengths[0] / 1e6
                ),
                **{name: f"{stats[name]:,}" for name in ("rows", "waiting", "evicted")},
                "table MB": sum(size for name, size in stats.items() if name.endswith("_bytes")) / 1e6,
                "resident MB": status("VmRSS") / 1e6,
            }
