"""What admission and eviction know of a local table, as tensors for a pickle."""

from typing import Any

import torch
from torch import Tensor

from hashbag import _engine
from hashbag.tables.arrays import capsules
from hashbag.tables.config import DTYPES, TableSpec

# With this much to spare, one export takes everything.
_SPARE = 8


def read(store: _engine.Store, table: int, spec: TableSpec) -> dict[str, Any]:
    """`uses` are in rising order of id."""
    stats = store.stats(table)
    room = stats["rows"] + _SPARE
    ids, uses, counts = _integers(room), _integers(room, 2), _integers(stats["waiting"] + _SPARE, 3)
    weights = torch.empty(room, spec.dim, dtype=DTYPES[spec.dtype], device="cpu").view(torch.uint8)
    for_ids, for_weights, for_uses, for_counts = capsules([ids, weights, uses, counts])
    rows, _ = store.export_rows(table, 0, False, for_ids, for_weights, for_uses, [])
    waiting, _ = store.export_counts(table, 0, for_counts)
    return {"steps": store.steps(table), "uses": uses[ids[:rows].argsort()], "counts": counts[:waiting]}


def restore(
    store: _engine.Store,
    table: int,
    spec: TableSpec,
    seed: int,
    ids: Tensor,
    rows: Tensor,
    history: dict[str, Any],
) -> None:
    """Replaces the table."""
    weights = rows.to(DTYPES[spec.dtype]).view(torch.uint8)
    for_ids, for_weights, for_uses, for_counts = capsules(
        tensor.cpu() for tensor in (ids, weights, history["uses"], history["counts"])
    )
    store.reset(table, seed, history["steps"])
    store.import_rows(table, for_ids, for_weights, for_uses, [])
    store.import_counts(table, for_counts)


def _integers(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int64, device="cpu")
