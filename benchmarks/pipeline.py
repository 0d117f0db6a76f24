"""Times what overlaps with a step: `hb.prefetch` on one process, and a memory rank's schedule."""

import gc
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import hashbag as hb
from benchmarks.contenders import Hashbag
from benchmarks.launch import on_ranks
from benchmarks.speed import WARM_UP, Result, alternate, one_pass
from benchmarks.workloads import Workload

SCHEDULES = {
    "neither": {"dependency_free_prefetch": False, "fine_grained_updates": False},
    "dependency-free prefetch": {"dependency_free_prefetch": True, "fine_grained_updates": False},
    "fine-grained updates": {"dependency_free_prefetch": False, "fine_grained_updates": True},
    "both": {"dependency_free_prefetch": True, "fine_grained_updates": True},
}


def prefetch(workload: Workload, rounds: int) -> Iterator[Result]:
    """A step with and without `hb.prefetch`. One thread leaves a core spare, and two leave none.

    The slow loader waits for as long as the round's plain step took. Whatever the prefetched loop then takes
    beyond a plain step counts as wait that is not hidden.
    """
    ours = Hashbag(workload, "RowwiseAdagrad").fill()
    batches = [ours.prepare(batch) for batch in workload.batches()]
    one_pass(ours.step, batches[:WARM_UP])
    oversleep = statistics.median(one_pass(time.sleep, [1e-4] * 100)) - 0.1

    def slow_loader(ms: float) -> Iterator[hb.KeyedJaggedTensor]:
        for batch in batches:
            time.sleep(max(ms - oversleep, 0) / 1e3)
            yield batch

    def one_round() -> Iterator[tuple[str, list[float]]]:
        torch.set_num_threads(1)
        yield "plain", (plain := one_pass(ours.step, batches))
        yield "slow", one_pass(ours.step, hb.prefetch(ours.tables, slow_loader(statistics.median(plain))))
        yield "prefetched", one_pass(ours.step, hb.prefetch(ours.tables, batches))
        torch.set_num_threads(2)
        yield "plain on two", one_pass(ours.step, batches)
        yield "prefetched on two", one_pass(ours.step, hb.prefetch(ours.tables, batches))

    ms = alternate(one_round, rounds)
    yield {
        "workload": workload.name,
        "plain": ms["plain"],
        "prefetched, slow loader": ms["slow"],
        "wait hidden, %": 100 * (1 - (ms["slow"] - ms["plain"]) / ms["plain"]),
        "prefetched": ms["prefetched"],
        "speed-up": ms["plain"] / ms["prefetched"],
        "two threads: plain": ms["plain on two"],
        "two threads: prefetched": ms["prefetched on two"],
        "two threads: speed-up": ms["plain on two"] / ms["prefetched on two"],
    }


def near_memory(workload: Workload, rounds: int) -> Iterator[Result]:
    """One trainer and one memory rank under `hb.prefetch`. Each turn has a new model, filled in full.

    Each round first times the step with no schedule and no dense pass, and sizes the dense pass to match. A
    half's share of the time saved is the mean of what it saves alone and what it adds to the other half.
    """
    ms = on_ranks(2, _schedule_times, workload, rounds)[0]
    neither, first, second, both = SCHEDULES
    lead = (ms[second] - ms[first]) / (ms[neither] - ms[both])
    shares = {first: 50 * (1 + lead), second: 50 * (1 - lead)}
    yield {"workload": workload.name, "schedule": neither, "dense pass": "none", "step": ms["sparse"]}
    for name in SCHEDULES:
        yield {
            "workload": workload.name,
            "schedule": name,
            "dense pass": ms[name, "dense"],
            "step": ms[name],
            "speed-up": ms[neither] / ms[name],
            "share of the time saved, %": shares.get(name, ""),
        }


class _DensePass:
    """Matrix products that take about `ms` in all."""

    def __init__(self, ms: float) -> None:
        self.left, self.right, self.out = torch.randn(3, 384, 384)
        self.products = round(ms / statistics.median(one_pass(self._multiply, range(100))))

    def _multiply(self, _: int) -> None:
        torch.mm(self.left, self.right, out=self.out)

    def run(self) -> float:
        return sum(one_pass(self._multiply, range(self.products)))


def _schedule_times(workload: Workload, rounds: int) -> dict[Any, float]:
    rows = workload.batches()

    def one_round() -> Iterator[tuple[Any, list[float]]]:
        dense = None
        for name, switches in SCHEDULES.items():
            ours = Hashbag(workload, "RowwiseAdagrad", memory_ranks=1)
            gc.collect()  # the last turn's tables
            if dist.get_rank() == 1:
                hb.serve(ours.tables, ours.optimizer, **switches)
                continue
            batches = [ours.prepare(batch) for batch in rows]
            one_pass(ours.fill().step, batches[-WARM_UP:])
            if dense is None:
                yield "sparse", (sparse := one_pass(ours.step, hb.prefetch(ours.tables, batches)))
                dense = _DensePass(statistics.median(sparse))
            steps, dense_passes = _train(ours, batches, dense)
            yield name, steps
            yield (name, "dense"), dense_passes
            hb.dismiss(ours.tables)

    return alternate(one_round, rounds)


def _train(ours: Hashbag, batches: list[Any], dense: _DensePass) -> tuple[list[float], list[float]]:
    """Milliseconds for each step, and for the dense pass within it."""
    dense_passes = []

    def step(batch: hb.KeyedJaggedTensor) -> None:
        pooled = ours.lookup(batch)
        dense_passes.append(dense.run())
        pooled.backward(ours.gradient)
        ours.optimizer.step()

    return one_pass(step, hb.prefetch(ours.tables, batches)), dense_passes
