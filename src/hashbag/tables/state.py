"""A group's tables as entries of a state dict: `NAME.ids` and `NAME.weight`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hashbag._engine import TableFullError
from hashbag.tables.group import TableGroup


def save(group: TableGroup, destination: dict[str, Any], prefix: str) -> None:
    for table, spec in enumerate(group.specs):
        destination[f"{prefix}{spec.name}.ids"], destination[f"{prefix}{spec.name}.weight"] = group.export(
            table
        )


def keys(group: TableGroup, prefix: str) -> set[str]:
    return {f"{prefix}{spec.name}.{part}" for spec in group.specs for part in ("ids", "weight")}


def load(
    group: TableGroup, state: Mapping[str, Any], prefix: str, missing: list[str], errors: list[str]
) -> None:
    """Replaces the tables that `state` has; none of them, if any entry is unsound."""
    present = {}
    for table, spec in enumerate(group.specs):
        if f"{prefix}{spec.name}.weight" in state:
            present[table] = prefix + spec.name
        else:
            missing.append(f"{prefix}{spec.name}.weight")
    try:
        try:
            contents = {table: _contents(state, key) for table, key in present.items()}
        except Exception as error:
            group.fail(error)
        group.assign(contents)
    except (TypeError, ValueError, TableFullError) as error:
        errors.append(str(error))


def _contents(state: Mapping[str, Any], key: str) -> tuple[Tensor, Tensor]:
    rows = state[f"{key}.weight"]
    if not isinstance(rows, Tensor) or not rows.is_floating_point() or rows.ndim != 2 or rows.is_meta:
        raise TypeError(f"{key}.weight must be a matrix of floats")
    # TorchRec saves no ids: its row i is id i.
    ids = torch.as_tensor(state[f"{key}.ids"]) if f"{key}.ids" in state else torch.arange(len(rows))
    return ids.cpu(), rows.cpu()
