"""Runs the benchmarks and prints Markdown tables. Times are in milliseconds. See docs/benchmarks.md."""

import argparse
import concurrent.futures
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import hashbag as hb
from benchmarks import (
    accuracy,
    checkpoints,
    gpu,
    memory,
    pipeline,
    placement,
    ranks,
    report,
    serving,
    speed,
    traffic,
    turnover,
)
from benchmarks.workloads import CRITEO, LARGE, ONE_TABLE, STREAM, UNIFORM, WORKLOADS, Workload

Measure = Callable[..., Iterator[speed.Result]]

SECTIONS: dict[str, tuple[Measure, tuple[Workload, ...]]] = {
    "bandwidth": (speed.bandwidth, ()),
    "step": (speed.step, WORKLOADS),
    "optimizers": (speed.optimizers, WORKLOADS),
    "precision": (speed.precision, LARGE),
    "turnover": (turnover.speed, (STREAM,)),
    "turnover-memory": (turnover.memory, (STREAM,)),
    "accuracy": (accuracy.auc, ()),
    "eval": (speed.evaluation, WORKLOADS),
    "scaling": (speed.scaling, ONE_TABLE),
    "growth": (memory.growth, ()),
    "small-tables": (memory.small_tables, ()),
    "ranks": (ranks.step, LARGE),
    "bytes": (traffic.sent, WORKLOADS),
    "prefetch": (pipeline.prefetch, WORKLOADS),
    "near-memory": (pipeline.near_memory, (UNIFORM,)),
    "world": (ranks.world, (CRITEO,)),
    "files": (placement.files, placement.WORKLOADS),
    "checkpoints": (checkpoints.save_and_load, ()),
    "serving": (serving.lookups, serving.MODELS),
    "gpu": (gpu.step, gpu.WORKLOADS),
}


def _in_fresh_process(measure: Measure, *args: Any) -> list[speed.Result]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(speed.collect, measure, *args).result()


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    peers = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    names = ("torch", "fbgemm-gpu-cpu", "torchrec")
    versions = ", ".join(f"{name} {peers[name]}" for name in names if name in peers)
    return f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores, {hb.simd()} kernels; {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    parser.add_argument(
        "--workloads", nargs="+", choices=sorted({w.name for _, some in SECTIONS.values() for w in some})
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="draw the step section's chart to this PNG file")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if args.chart and "step" not in args.sections:
        parser.error("--chart needs the step section")

    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # huge pages for the peers' tables too
    print(_machine())
    results = {}
    for section in args.sections:
        measure, workloads = SECTIONS[section]
        cases = [(w, args.rounds) for w in workloads if not args.workloads or w.name in args.workloads]
        rows = [row for case in (cases if workloads else [()]) for row in _in_fresh_process(measure, *case)]
        if rows:
            results[section] = rows
            print(f"\n## {section}\n\n{report.markdown(rows)}", flush=True)
    if "step" in results:
        for threads, mean in report.geometric_means(results["step"]).items():
            print(f"\nGeometric mean of the step's speed-up on {threads} thread(s): {mean:.2f}")
        if args.chart:
            report.chart(results["step"], _machine(), args.chart)
    if "ranks" in results:
        for column in ranks.SPEED_UPS:
            mean = statistics.geometric_mean(row[column] for row in results["ranks"])
            print(f"\nGeometric mean of the {column} on two ranks: {mean:.2f}")
    if args.json:
        args.json.write_text(json.dumps({"machine": _machine(), **results}, indent=1))


if __name__ == "__main__":
    main()
