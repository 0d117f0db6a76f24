"""Tables of 3 GiB in files, behind a cache of 1 GiB, against the same tables on the heap."""

import dataclasses
import itertools
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator

import torch

from benchmarks.contenders import Hashbag
from benchmarks.memory import baseline_bytes, status
from benchmarks.speed import THREADS, Result, one_pass
from benchmarks.workloads import CRITEO, Workload

CACHE_BYTES = 2**30
WORKLOADS = (
    dataclasses.replace(
        CRITEO, name="criteo-3gib", rows=tuple(rows * 7 // 5 + 1 for rows in CRITEO.rows), batch_count=100
    ),
    Workload("one-table-3gib", (12_400_000,), 64, (26,), 4096, batch_count=100),
)


def files(workload: Workload, rounds: int) -> Iterator[Result]:
    """Mean times, on new batches, once the cache is full and every miss evicts. The files are in TMPDIR."""
    baseline_bytes()
    with tempfile.TemporaryDirectory() as folder:
        before, placement = status("RssAnon"), f"file:{folder}"
        cached = Hashbag(workload, "RowwiseAdagrad", cache_bytes=CACHE_BYTES, placement=placement).fill()
        seeds = itertools.count(1)
        while _total(cached, "cache_bytes") < 0.99 * CACHE_BYTES:
            one_pass(cached.step, map(cached.prepare, workload.shortened(5).batches(next(seeds))))
        anonymous = status("RssAnon") - before
        reads, misses = _total(cached, "cache_reads"), _total(cached, "cache_misses")

        contenders = {"heap": Hashbag(workload, "RowwiseAdagrad").fill(), "file, cached": cached}
        one_pass(contenders["heap"].step, map(cached.prepare, workload.batches()))
        times = defaultdict(list)
        for threads in THREADS * rounds:
            torch.set_num_threads(threads)
            batches = [cached.prepare(batch) for batch in workload.batches(next(seeds))]
            for name, contender in contenders.items():
                times[threads, name] += one_pass(contender.step, batches)
        hit_rate = 1 - (_total(cached, "cache_misses") - misses) / (_total(cached, "cache_reads") - reads)
        for threads in THREADS:
            ms = {name: statistics.mean(times[threads, name]) for name in contenders}
            yield {
                "workload": workload.name,
                "threads": threads,
                **ms,
                "% of the heap's speed": 100 * ms["heap"] / ms["file, cached"],
                "hit rate": hit_rate,
                "anonymous MB": anonymous / 1e6,
                "budget and index MB": (CACHE_BYTES + _total(cached, "index_bytes")) / 1e6,
            }


def _total(ours: Hashbag, name: str) -> int:
    return sum(ours.tables.table(key).stats()[name] for key in ours.keys)
