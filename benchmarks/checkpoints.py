"""Saves and loads against plain writes and reads of as many bytes, in the temporary folder. Linux only."""

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import hashbag as hb
from benchmarks.memory import status
from benchmarks.speed import Result

DIM = 64
_BLOCK = 1 << 25
_BATCH = 1 << 16
_ODD = 0x1E3779B97F4A7C15


def _model() -> tuple[hb.EmbeddingBagCollection, torch.optim.Optimizer]:
    tables = hb.EmbeddingBagCollection([hb.EmbeddingBagConfig(name="t", embedding_dim=DIM)])
    return tables, hb.optim.RowwiseAdagrad(tables, lr=0.05)


def _train(tables: hb.EmbeddingBagCollection, optimizer: torch.optim.Optimizer, rows: torch.Tensor) -> None:
    for ids in (rows * _ODD).split(_BATCH):
        pooled = tables(hb.KeyedJaggedTensor(["t"], ids, lengths=torch.ones_like(ids))).values()
        pooled.backward(pooled.detach())
        optimizer.step()


def _measure(task: Callable[..., object], *arguments: object) -> tuple[float, float]:
    """Seconds, and the MB by which the peak of resident memory lay above both the start and the end."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = status("VmRSS"), time.perf_counter()
    _kept = task(*arguments)
    seconds = time.perf_counter() - start
    return seconds, (status("VmHWM") - max(before, status("VmRSS"))) / 1e6


def _write(folder: Path, size: int, block: np.ndarray) -> None:
    folder.mkdir()
    with (folder / "plain").open("wb") as file:
        for at in range(0, size, _BLOCK):
            file.write(block[: size - at])
        file.flush()
        os.fsync(file.fileno())


def _read(folder: Path, size: int, room: int) -> np.ndarray:
    """Into new memory of `room` bytes, round and round."""
    memory = np.empty(room, np.uint8)
    with (folder / "plain").open("rb", buffering=0) as file:
        for at in range(0, size, _BLOCK):
            file.readinto(memory[at % room :][:_BLOCK])
    return memory


def _uncache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _round(root: Path, rows: int) -> dict[str, tuple[float, ...]]:
    """For each operation: bytes, seconds, extra MB, and its yardsticks' seconds."""
    ours, plain = root / "checkpoint", root / "plain"
    tables, optimizer = _model()
    order = torch.randperm(rows)
    _train(tables, optimizer, order)
    save = _measure(hb.save, ours, tables, optimizer)
    size = _size(ours)
    _train(tables, optimizer, torch.randperm(rows)[: rows // 100])
    delta = _measure(hb.save, ours, tables, optimizer, True)
    results = {"incremental": (_size(ours) - size, *delta)}
    del tables, optimizer
    for cache in ("cold", "warm"):
        model = None
        model = _model()
        if cache == "cold":
            _uncache(ours)
        results[f"load, {cache}"] = (size, *_measure(hb.load, ours, *model))
    results["load over a full table, warm"] = (size, *_measure(hb.load, ours, *model))
    del model
    shutil.rmtree(ours)
    os.sync()

    block = np.random.default_rng(0).integers(0, 256, _BLOCK, np.uint8)
    results["save"] = (size, *save, _measure(_write, plain, size, block)[0])
    for cache in ("cold", "warm"):
        times = []
        for room in (size, _BLOCK):
            if cache == "cold":
                _uncache(plain)
            times.append(_measure(_read, plain, size, room)[0])
        for name in results:
            results[name] += tuple(times) if name.endswith(cache) else ()
    shutil.rmtree(plain)
    os.sync()
    return results


def save_and_load(gigabytes: float = 4, rounds: int = 3) -> Iterator[Result]:
    """One table with row-wise Adagrad. A plain read fills new memory, as a load must, or else one buffer."""
    with tempfile.TemporaryDirectory() as root:
        runs = [_round(Path(root), int(gigabytes * 1e9) // (4 * DIM)) for _ in range(rounds)]
    medians = {
        name: [statistics.median(values) for values in zip(*(run[name] for run in runs), strict=True)]
        for name in runs[0]
    }
    save, delta = medians.pop("save"), medians.pop("incremental")
    for name, (size, seconds, extra, plain, *discarding) in {"save": save, **medians}.items():
        yield {
            "operation": name,
            "GB": size / 1e9,
            "time": 1e3 * seconds,
            "extra MB": extra,
            "plain": 1e3 * plain,
            "% of plain speed": 100 * plain / seconds,
            "% of a read into one buffer": 100 * discarding[0] / seconds if discarding else "",
        }
    yield {
        "operation": "incremental save after 1%",
        "GB": delta[0] / 1e9,
        "time": 1e3 * delta[1],
        "extra MB": delta[2],
        "% of the save's bytes": 100 * delta[0] / save[0],
        "% of its time": 100 * delta[1] / save[1],
    }
