"""Pooled lookups in a serving file from raw ids, against FBGEMM's inference tables on mapped ids."""

import contextlib
import dataclasses
import io
import re
import tempfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import torch

import hashbag as hb
from benchmarks.contenders import Hashbag
from benchmarks.speed import THREADS, Result, alternate, one_pass
from benchmarks.workloads import Workload, raw_ids

# The model classes of Gupta et al. (HPCA 2020), with uniform ids.
MODELS = (
    Workload("rmc1", (4_000_000,) * 8, 32, (80,) * 8, 1, skewed=False),
    Workload("rmc2", (500_000,) * 32, 64, (120,) * 32, 1, skewed=False),
    Workload("rmc3", (2_000_000,) * 10, 32, (20,) * 10, 1, skewed=False),
)
BATCHES = (1, 16, 128, 1024)
DTYPES = ("int8", "int4")
IDS_A_PASS = 2_000_000  # enough to push the last pass's rows out of the caches


def fbgemm(workload: Workload, dtype: str) -> torch.nn.Module:
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as ops

    specs = [
        (name, rows, workload.dim, ops.SparseType(dtype), ops.EmbeddingLocation.HOST)
        for name, rows in zip(workload.table_names(), workload.rows, strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        tables = ops.IntNBitTableBatchedEmbeddingBagsCodegen(
            specs, device="cpu", bounds_check_mode=ops.BoundsCheckMode.NONE, output_dtype=ops.SparseType.FP32
        )
    tables.initialize_weights()
    for codes, scalings in tables.split_embedding_weights():
        codes.fill_(0x5A)
        scalings.copy_(torch.tensor([0.001, -0.01], dtype=torch.float16).view(torch.uint8))
    return tables


def huge_share(path: Path) -> float:
    """How much of the file Linux has mapped with huge pages."""
    maps = Path("/proc/self/smaps")
    pattern = rf"{re.escape(str(path))}\n.*?FilePmdMapped: +(\d+)"
    found = re.search(pattern, maps.read_text(), re.DOTALL) if maps.exists() else None
    return 1024 * int(found[1]) / path.stat().st_size if found else 0.0


def lookups(workload: Workload, rounds: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        paths = {dtype: Path(folder, dtype) for dtype in DTYPES}
        model = Hashbag(workload, "SGD").fill().tables
        for dtype, path in paths.items():
            hb.export(path, model, dtype)
        del model
        for dtype, path in paths.items():
            ours, theirs = hb.open(path)[""], fbgemm(workload, dtype)
            facts = {"bytes a row": path.stat().st_size / sum(workload.rows), "huge pages": huge_share(path)}
            for batch in BATCHES:
                times = race(dataclasses.replace(workload, batch=batch), ours, theirs, rounds)
                yield {"workload": workload.name, "dtype": dtype, "batch": batch, **times, **facts}


@torch.inference_mode()
def race(workload: Workload, ours: torch.nn.Module, theirs: torch.nn.Module, rounds: int) -> Result:
    keys, lengths = workload.table_names(), workload.bag_lengths()
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    count = min(max(IDS_A_PASS // int(offsets[-1]), 5), 4000)
    mapped = [torch.cat(batch).int() for batch in workload.shortened(count).batches()]
    raw = [hb.KeyedJaggedTensor(keys, raw_ids(rows.long()), lengths=lengths) for rows in mapped]
    passes: dict[str, tuple[Any, list[Any]]] = {
        "hashbag": (lambda features: ours(features).values(), raw),
        "FBGEMM": (lambda rows: theirs(rows, offsets), mapped),
    }

    def one_round() -> Iterator[tuple[Hashable, list[float]]]:
        for threads in THREADS:
            torch.set_num_threads(threads)
            for name, (run, batches) in passes.items():
                yield (name, threads), one_pass(run, batches)

    ms = alternate(one_round, rounds)
    # FBGEMM's wheel uses one core whatever is asked, so it gets its better time.
    peer = min(ms["FBGEMM", threads] for threads in THREADS)
    return {
        "FBGEMM": peer,
        **{f"hashbag, {threads} thread(s)": ms["hashbag", threads] for threads in THREADS},
        **{f"speed-up on {threads}": peer / ms["hashbag", threads] for threads in THREADS},
    }
