"""Loads pretrained vectors into a model's tables."""

import collections
import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hashbag._engine import TableFullError
from hashbag.serving.team import Team
from hashbag.tables.config import TableSpec
from hashbag.tables.handle import Table

_DOING = "hashbag.load_vectors"


def load_vectors(
    path: str | os.PathLike[str], model: torch.nn.Module, table: str | None = None
) -> dict[str, int]:
    """Writes the rows of a Parquet file with the columns table, id and vector. Returns their counts by table.

    With `table`, only that table is loaded, and the file needs no table column. Other ids keep their rows.
    The whole file is checked before a table changes. On a distributed model all trainers call this
    together, and the first reads.
    """
    from hashbag.serving.parquet import reading

    team = Team(model)
    specs = {spec.name: spec for spec, handle in team.tables if isinstance(handle, Table)}
    handles = {spec.name: handle for spec, handle in team.tables}
    names = list(specs)
    with team.alone():
        if not specs or (table is not None and table not in specs):
            raise ValueError(
                f"the model has no trainable table{f' {table!r}' if table else ''}; it has {names}"
            )
    present = {name: handles[name].ids() for name in names if _can_fill_up(specs[name])}

    loaded: dict[str, int] = collections.Counter()
    with contextlib.ExitStack() as stack:
        with team.alone():
            chunks: Iterable[tuple[str, Tensor, Tensor]] = ()
            if team.leads:
                chunks = stack.enter_context(reading(Path(path), specs, table))
                _check(f"cannot load vectors from {path}", chunks, specs, table, present)
            remaining = iter(chunks)
        while True:
            with team.alone():
                chunk = next(remaining, None)
            position = team.share(_DOING, names.index(chunk[0]) if chunk else -1)
            if position < 0:
                return dict(loaded)
            name = names[position]
            ids, rows = chunk[1:] if chunk else (torch.empty(0, device="cpu"), _no_rows(specs[name]))
            handles[name].write(ids, rows)
            loaded[name] += team.share(_DOING, len(ids))


def _no_rows(spec: TableSpec) -> Tensor:
    return torch.empty(0, spec.dim, device="cpu")


def _can_fill_up(spec: TableSpec) -> bool:
    return spec.row_limit is not None and spec.hash_size is None


def _check(
    refusal: str,
    chunks: Iterable[tuple[str, Tensor, Tensor]],
    specs: dict[str, TableSpec],
    table: str | None,
    present: dict[str, Tensor],
) -> None:
    """Reads the whole file, and keeps only its ids."""
    seen = collections.defaultdict(list)
    for name, some_ids, _ in chunks:
        seen[name].append(some_ids.numpy())
    if table is not None and table not in seen:
        raise ValueError(f'{refusal}: it has none for table "{table}"')
    for name in list(seen):
        spec, ids = specs[name], np.concatenate(seen.pop(name))
        if spec.hash_size:
            ids %= spec.hash_size
        ids.sort()
        if (repeated := ids[1:][ids[1:] == ids[:-1]]).size:
            what = f"row {repeated[0]} of hash_size" if spec.hash_size else f"id {repeated[0]} of"
            raise ValueError(f'{refusal}: it has several for {what} table "{name}"')
        if name in present and (rows := len(np.union1d(ids, present[name].numpy()))) > (spec.max_rows or 0):
            raise TableFullError(
                f'{refusal}: table "{name}" would have {rows} rows, but has max_rows={spec.max_rows}'
            )
