"""Names the parts of an optimizer's per-row state, which the engine keeps as one matrix."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hashbag.tables.config import TableSpec


class StateLayout(NamedTuple):
    """The columns of that matrix: `dim` for each of `per_value`, then one for each of `per_row`."""

    per_value: tuple[str, ...] = ()
    per_row: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.per_value + self.per_row

    def width(self, dim: int) -> int:
        return len(self.per_value) * dim + len(self.per_row)

    def split(self, matrix: Tensor, dim: int) -> dict[str, Tensor]:
        wide = len(self.per_value) * dim
        parts = [matrix[:, at : at + dim] for at in range(0, wide, dim)] + list(matrix[:, wide:].unbind(1))
        return {name: part.contiguous() for name, part in zip(self.names, parts, strict=True)}

    def join(self, entry: Mapping[str, Any]) -> Tensor:
        return torch.column_stack([entry[name].cpu() for name in self.names])

    def check(self, entry: Mapping[str, Any], spec: TableSpec) -> None:
        """Raises unless `entry` is one table's saved state in this layout."""
        wanted = {"step", "ids", *self.names} if self.names else {"step"}
        if set(entry) != wanted:
            raise ValueError(
                f'table "{spec.name}": this optimizer keeps {sorted(wanted)}, '
                f"but the saved one has {sorted(entry)}"
            )
        rows = len(entry.get("ids", ()))
        for name in self.names:
            shape = (rows, spec.dim) if name in self.per_value else (rows,)
            if entry[name].shape != shape:
                raise ValueError(
                    f'table "{spec.name}": "{name}" should have shape {shape}, not {tuple(entry[name].shape)}'
                )
