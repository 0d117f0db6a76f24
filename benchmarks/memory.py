"""Measures memory and the evenness of growth. Each function needs a fresh Linux process."""

import re
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.contenders import Hashbag
from benchmarks.speed import Result, one_pass
from benchmarks.workloads import Workload

BATCH = 16384
DIM = 16
STAGES = (1, 2, 5, 10, 20, 50)  # millions of rows


def status(field: str) -> int:
    """One of this process's memory figures, in bytes."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1])


def _stolen() -> int:
    """Clock ticks in which a hypervisor has kept this machine from running."""
    return int(Path("/proc/stat").read_text().split()[8])


def baseline_bytes() -> int:
    """Resident bytes once torch has loaded all that a step needs. Also resets the peak."""
    warm = Hashbag(Workload("warm-up", (1,), DIM, (1,), BATCH), "RowwiseAdagrad")
    warm.step(warm.prepare([torch.arange(BATCH)]))
    del warm
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def growth() -> Iterator[Result]:
    """Trains one table on nothing but new ids. Each stage gives the worst figures of any of its steps.

    The overhead is the process's peak resident memory, less weights and optimizer state, over the rows at
    that step. It includes the index, the batch's outputs and scratch, and the unused ends of huge pages.
    """
    ours = Hashbag(Workload("growth", (1,), DIM, (1,), BATCH), "RowwiseAdagrad")
    baseline = baseline_bytes()
    rows = 0
    stages = []
    for millions in STAGES:
        times, undisturbed, overheads = [], [], []
        while rows < millions * 10**6:
            batch = ours.prepare([torch.arange(rows, rows + BATCH)])
            stolen = _stolen()
            times += one_pass(ours.step, [batch])
            if _stolen() - stolen <= 1:  # one tick may be a mere rounding
                undisturbed.append(times[-1])
            rows += BATCH
            if rows >= STAGES[0] * 10**6:
                overheads.append((status("VmHWM") - baseline) / rows - 4 * (DIM + 1))
        stages.append((millions, times, undisturbed, max(overheads)))
    overall = statistics.median(ms for _, times, _, _ in stages for ms in times)
    for millions, times, undisturbed, overhead in stages:
        yield {
            "up to rows": f"{millions} M",
            "overhead, bytes a row": overhead,
            "median step": statistics.median(times),
            "slowest / run's median": max(times) / overall,
            "steps with steal time": len(times) - len(undisturbed),
            "slowest without": max(undisturbed) / overall,
        }


def small_tables() -> Iterator[Result]:
    """1,000 tables of 10 rows, after a step of Adam."""
    baseline = baseline_bytes()
    ours = Hashbag(Workload("small", (10,) * 1000, 64, (1,) * 1000, 10), "Adam")
    ours.step(ours.prepare([torch.arange(10)] * 1000))
    yield {"tables": 1000, "rows each": 10, "peak MB": (status("VmHWM") - baseline) / 1e6}
