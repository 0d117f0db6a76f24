"""What low precision costs in AUC, on the real data sets in the folder that HASHBAG_DATA names."""

import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pyarrow import csv

import hashbag as hb
from benchmarks.speed import Result
from hashbag import _features
from hashbag.models import DLRM

SEEDS = 5
BATCH = 128
Data = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""Numbers, ids and labels, each with a row for every sample."""


def auc() -> Iterator[Result]:
    """A small DLRM, one pass over a random 80%, scored on the rest. Each figure is the mean over the seeds.

    bf16 and fp16 are trained so. int8 and int4 are exported from the fp32 model.
    """
    if "HASHBAG_DATA" not in os.environ:
        print("The accuracy section is skipped, since HASHBAG_DATA is not set.")
        return
    torch.set_num_threads(1)
    for name, data in _data_sets(Path(os.environ["HASHBAG_DATA"])):
        order = torch.randperm(len(data[0]), generator=torch.Generator().manual_seed(0))
        train, test = (
            tuple(part[rows] for part in data) for rows in order.tensor_split([len(order) * 4 // 5])
        )
        scores = defaultdict(list)
        for seed in range(SEEDS):
            for dtype in ("BF16", "FP16", "FP32"):
                model = _trained(train, hb.DataType[dtype], seed)
                scores[dtype.lower()].append(_score(model, test))
            tables = model.tables
            for dtype in ("int8", "int4"):
                with tempfile.TemporaryDirectory() as folder:
                    hb.export(Path(folder, "tables"), tables, dtype)
                    model.tables = hb.open(Path(folder, "tables"))[""]
                    scores[dtype].append(_score(model, test))
        base = scores.pop("fp32")
        changes = {dtype: np.subtract(aucs, base) for dtype, aucs in scores.items()}
        yield {
            "data": name,
            "fp32": f"{statistics.mean(base):.4f}",
            **{dtype: f"{change.mean():+.4f} ({abs(change).max():.4f})" for dtype, change in changes.items()},
        }


def _data_sets(folder: Path) -> Iterator[tuple[str, Data]]:
    criteo = _text(folder / "criteo-kaggle-10k.tsv", "\t")
    yield "criteo-kaggle-10k", _encoded(criteo[1:14], criteo[14:], pc.equal(criteo[0], "1"))
    avazu = [column[1:] for column in _text(folder / "avazu-10k.csv")]
    yield "avazu-10k", _encoded([], avazu[2:], pc.equal(avazu[1], "1"))
    adult = [pc.utf8_trim_whitespace(column) for column in _text(folder / "adult-train.csv")]
    numbers = (0, 2, 4, 10, 11, 12)
    tokens = [column for at, column in enumerate(adult[:14]) if at not in numbers]
    yield "adult-train", _encoded([adult[at] for at in numbers], tokens, pc.equal(adult[14], ">50K"))
    ratings = [column[1:] for column in _text(folder / "ml-latest-small" / "ratings.csv")]
    yield "ml-latest-small", _encoded([], ratings[:2], pc.greater_equal(ratings[2].cast(pa.float32()), 4))


def _text(path: Path, separator: str = ",") -> list[pa.Array]:
    table = csv.read_csv(
        path,
        csv.ReadOptions(autogenerate_column_names=True),
        csv.ParseOptions(delimiter=separator),
        csv.ConvertOptions(column_types={f"f{at}": pa.string() for at in range(40)}),
    )
    return [column.combine_chunks() for column in table.columns]


def _encoded(numbers: list[pa.Array], tokens: list[pa.Array], labels: pa.Array) -> Data:
    values = [pc.if_else(pc.equal(column, ""), "0", column).cast(pa.float32()) for column in numbers]
    dense = torch.tensor(np.column_stack(values)) if values else torch.zeros(len(labels), 1)
    dense = dense.sign() * dense.abs().log1p()
    ids = torch.tensor(np.column_stack([column.dictionary_encode().indices for column in tokens]))
    return (dense - dense.mean(0)) / (dense.std(0) + 1e-9), ids.long(), torch.tensor(np.array(labels)).float()


def _logits(model: DLRM, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    keys, lengths = [str(at) for at in range(ids.shape[1])], torch.ones(ids.numel(), dtype=torch.int32)
    return model(dense, hb.KeyedJaggedTensor(keys, ids.T.flatten(), lengths=lengths))


def _trained(data: Data, dtype: hb.DataType, seed: int) -> DLRM:
    torch.manual_seed(seed)
    configs = [
        hb.EmbeddingBagConfig(name=str(at), embedding_dim=16, data_type=dtype)
        for at in range(data[1].shape[1])
    ]
    model = DLRM(hb.EmbeddingBagCollection(configs, seed=seed), data[0].shape[1], bottom=(32,), top=(64,))
    optimizers = hb.optim.RowwiseAdagrad(model, lr=0.05), torch.optim.Adagrad(model.parameters(), lr=0.02)
    for dense, ids, labels in zip(*(part.split(BATCH) for part in data), strict=True):
        torch.nn.functional.binary_cross_entropy_with_logits(_logits(model, dense, ids), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def _score(model: DLRM, data: Data) -> float:
    return _features.auc(_logits(model, *data[:2]).numpy(), data[2].numpy())
