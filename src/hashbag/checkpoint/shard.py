"""What the owner of tables' rows does in a save or a load. Arguments and results are plain data."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from hashbag import _engine
from hashbag.checkpoint import columns, folder, schema, streams
from hashbag.checkpoint.errors import CheckpointError
from hashbag.checkpoint.records import Layout, Part, TableEntry
from hashbag.tables.arrays import from_dlpack
from hashbag.tables.config import DTYPES, TableSpec


@dataclass
class Shard:
    """This process's share of one table, and what the step in hand asks of it."""

    store: _engine.Store
    table: int
    spec: TableSpec
    states: list[tuple[_engine.Optimizer, int]]
    label: str | None
    """Shards with the same one hold the same ids. None for a whole table."""
    order: Any


def survey(shards: list[Shard]) -> list[dict[str, Any]]:
    facts = []
    for shard in shards:
        store, table = shard.store, shard.table
        rows, steps = store.stats(table)["rows"], store.steps(table)
        blank = steps == 0 and not (store.changed(table) if shard.spec.hash_size else rows)
        facts.append({"rows": rows, "steps": steps, "blank": blank, "saved_as": store.saved_as(table)})
    return facts


def write(shards: list[Shard], path: str, prefix: str, rank: int) -> list[dict[str, list[Part]]]:
    """An order has the `layout`, and says whether to write `changes` only."""
    folder.check_saving(Path(path), prefix)
    written = []
    with streams.Writer(Path(path), prefix, rank) as writer:
        for shard in shards:
            found: dict[str, list[Part]] = {"erased": [], "counts": []}
            if shard.order["changes"] and len(erased := from_dlpack(shard.store.erased(shard.table))):
                fill = streams.copying([{"erased": erased}])
                found["erased"] = writer.rows(columns.ERASED, fill, shard.label)
            fill = _paging(functools.partial(_export_rows, shard))
            found["rows"] = writer.rows(columns.of_rows(Layout(**shard.order["layout"])), fill, shard.label)
            if shard.spec.admit_after is not None:
                fill = _paging(functools.partial(_export_counts, shard))
                found["counts"] = writer.rows(columns.COUNTS, fill, shard.label)
            written.append(found)
    return written


def read(shards: list[Shard], path: str, rank: int) -> list[int]:
    """Checks the parts of each order's `entry`. With `apply` they replace the table. Returns row counts.

    `columns` says which of the saved states goes to each optimizer, if any.
    """
    entries = [schema.build(TableEntry, shard.order["entry"]) for shard in shards]
    work = [
        (shard, source)
        for shard, entry in zip(shards, entries, strict=True)
        for source in columns.of_table(entry)
        if _may_share_ids(shard.label, source[0].shard)
    ]
    if rank:
        folder.check_shared(Path(path), (part for _, (part, _) in work))
    for shard, entry in zip(shards, entries, strict=True):
        if shard.order["apply"]:
            shard.store.reset(shard.table, entry.seed, entry.steps)
    for at, tensors in enumerate(streams.read(Path(path), (source for _, source in work))):
        shard, (part, _) = work[at]
        if "weights" in tensors:
            tensors["weights"] = _converted(tensors["weights"], shard.spec)
        try:
            if shard.order["apply"]:
                _apply(shard, tensors)
        except ValueError as error:
            raise CheckpointError(f"the part {Path(path, part.file)} is unsound: {error}") from error
    return [shard.store.stats(shard.table)["rows"] for shard in shards]


def clear(shards: list[Shard]) -> list[None]:
    """An order is a seed."""
    for shard in shards:
        shard.store.reset(shard.table, shard.order, 0)
    return [None] * len(shards)


def mark(shards: list[Shard]) -> list[None]:
    """An order is a token."""
    for shard in shards:
        shard.store.mark_saved(shard.table, shard.order)
    return [None] * len(shards)


STEPS: dict[str, Callable[..., list[Any]]] = {s.__name__: s for s in (survey, write, read, clear, mark)}
WRITING = ("read", "clear")


def _paging(export: Callable[[int, dict[str, Tensor]], tuple[int, int | None]]) -> streams.Fill:
    cursor: int | None = 0

    def fill(tensors: dict[str, Tensor]) -> tuple[int, bool]:
        nonlocal cursor
        count, cursor = export(cursor or 0, tensors)
        return count, cursor is not None

    return fill


def _export_rows(shard: Shard, cursor: int, tensors: dict[str, Tensor]) -> tuple[int, int | None]:
    arrays = _arrays(shard, tensors, list(range(len(shard.states))))
    return shard.store.export_rows(shard.table, cursor, shard.order["changes"], *arrays)


def _export_counts(shard: Shard, cursor: int, tensors: dict[str, Tensor]) -> tuple[int, int | None]:
    return shard.store.export_counts(shard.table, cursor, to_dlpack(tensors["counts"]))


def _apply(shard: Shard, tensors: dict[str, Tensor]) -> None:
    if "erased" in tensors:
        shard.store.erase(shard.table, to_dlpack(tensors["erased"]))
    elif "counts" in tensors:
        shard.store.import_counts(shard.table, to_dlpack(tensors["counts"]))
    else:
        shard.store.import_rows(shard.table, *_arrays(shard, tensors, shard.order["columns"]))


def _arrays(shard: Shard, tensors: dict[str, Tensor], indices: list[Any]) -> tuple[Any, Any, Any, Any]:
    states = [
        (*state, to_dlpack(tensors[name]))
        for state, name in zip(shard.states, map(columns.state, indices), strict=True)
        if name in tensors
    ]
    uses = to_dlpack(tensors["uses"]) if "uses" in tensors else None
    return to_dlpack(tensors["ids"]), to_dlpack(tensors["weights"].view(torch.uint8)), uses, states


def _converted(saved: Tensor, spec: TableSpec) -> Tensor:
    weights = saved.to(DTYPES[spec.dtype])
    if weights is not saved and spec.dtype != "fp32" and weights.isinf().sum() > saved.isinf().sum():
        raise CheckpointError(f'table "{spec.name}" has saved values that are too large for {spec.dtype}')
    return weights


def _may_share_ids(ours: str | None, theirs: str | None) -> bool:
    def scheme(label: str) -> tuple[str, str]:
        return label.partition(" ")[0], label.partition("/")[2]

    return ours is None or theirs is None or ours == theirs or scheme(ours) != scheme(theirs)
