"""A group's tables as entries of a state dict: `NAME.ids` and `NAME.weight`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hashbag._engine import TableFullError
from hashbag.tables.arrays import integers
from hashbag.tables.group import TableGroup


def save(group: TableGroup, destination: dict[str, Any], prefix: str) -> None:
    for table, spec in enumerate(group.specs):
        destination[f"{prefix}{spec.name}.ids"], destination[f"{prefix}{spec.name}.weight"] = group.export(table)


def keys(group: TableGroup, prefix: str) -> set[str]:
    return {f"{prefix}{spec.name}.{part}" for spec in group.specs for part in ("ids", "weight")}


def load(group: TableGroup, state: Mapping[str, Any], prefix: str, missing: list[str], errors: list[str]) -> None:
    """Replaces the tables that `state` has; none of them, if any entry is unsound."""
    sound = []
    known_errors = len(errors)
    for table, spec in enumerate(group.specs):
        key = f"{prefix}{spec.name}.weight"
        if key not in state:
            missing.append(key)
            continue
        try:
            sound.append((table, *_checked(group, table, state.get(f"{prefix}{spec.name}.ids"), state[key])))
        except (TypeError, ValueError, TableFullError) as error:
            errors.append(f"{key}: {error}")
    if len(errors) == known_errors:
        for table, ids, rows in sound:
            group.assign(table, ids, rows)


def _checked(group: TableGroup, table: int, ids: Any, rows: Any) -> tuple[Tensor, Tensor]:
    dim = group.specs[table].dim
    if not isinstance(rows, Tensor) or not rows.is_floating_point() or rows.is_meta:
        raise TypeError(f"expected a tensor of floats, but got {getattr(rows, 'dtype', type(rows).__name__)}")
    if rows.ndim != 2 or rows.shape[1] != dim:
        raise ValueError(f"the table's dimension is {dim}, but the saved rows have shape {tuple(rows.shape)}")
    # TorchRec saves no ids: its row i is id i.
    ids = torch.arange(len(rows), device="cpu") if ids is None else torch.as_tensor(ids).cpu()
    group.store.check_assignable(table, integers(ids, "ids"))
    if len(ids) != len(rows):
        raise ValueError(f"there are {len(ids)} ids for {len(rows)} rows")
    return ids, rows.cpu()
