"""Invented rows of Criteo's shape, and helpers that write and read them."""

import math
import random
from pathlib import Path

import numpy as np

from hashbag.data.criteo import open_criteo
from hashbag.data.samples import Samples, Source

HEADER = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


def make_rows(count: int, seed: int = 0) -> list[list[str]]:
    """The label follows the token in C1 nine times in ten, and nothing else."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        numbers = [rng.choice(["", str(rng.randint(-3, 5000))]) for _ in range(13)]
        tokens = [rng.choice(["", f"{rng.randrange(40) * 0x05E1234B:08x}"]) for _ in range(25)]
        key = rng.randrange(6)
        rows.append([str(key % 2 ^ (rng.random() < 0.1)), *numbers, f"{key:08x}", *tokens])
    return rows


def as_text(rows: list[list[str]], separator: str = "\t", end: str = "\n") -> str:
    return "".join(separator.join(row) + end for row in rows)


def write(path: Path, text: str) -> Path:
    path.write_bytes(text.encode())
    return path


def gather(source: Source) -> Samples:
    chunks = [samples for samples, _ in source.chunks()]
    return Samples(*(np.concatenate([getattr(c, k) for c in chunks]) for k in ("labels", "dense", "ids")))


def read(*paths: Path) -> Samples:
    return gather(open_criteo(paths))


def assert_same(actual: Samples, expected: Samples) -> None:
    for name in ("labels", "dense", "ids"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


def signed_log(cell: str) -> float:
    value = float(cell or 0)
    return math.copysign(math.log1p(abs(value)), value)
