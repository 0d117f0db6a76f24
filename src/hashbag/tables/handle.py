"""Direct access to one table's rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hashbag.tables.arrays import floats, from_dlpack, integers
from hashbag.tables.group import TableGroup

Ids = Tensor | Sequence[int]


class Table:
    """One table of a collection, as `collection.table(name)` returns it."""

    def __init__(self, group: TableGroup, index: int) -> None:
        self._group = group
        self._index = index

    @property
    def name(self) -> str:
        return self._group.specs[self._index].name

    @property
    def requires_grad(self) -> bool:
        return self._group.trains(self._index)

    def requires_grad_(self, requires_grad: bool = True) -> "Table":
        """`False` freezes the table: it reads as in eval mode, and drops any gradient that it has."""
        self._group.set_frozen(self._index, not requires_grad)
        return self

    def __len__(self) -> int:
        return int(self.stats()["rows"])

    def ids(self) -> Tensor:
        """The ids that have rows, in rising order."""
        return self._group.ids(self._index)

    def read(self, ids: Ids) -> Tensor:
        """A copy of each id's row; zeros for an id that has none."""
        return from_dlpack(self._group.store.read(self._index, self._ids(ids)))

    def write(self, ids: Ids, rows: Tensor | Sequence[Sequence[float]]) -> None:
        """Sets rows, inserting ids as needed. Of duplicates the last wins. Optimizer state is kept."""
        try:
            values = floats(_on_host(rows), f'table "{self.name}": rows', 2)
        except Exception as error:
            self._group.fail(error)
        self._group.store.write(self._index, self._ids(ids), values)

    def erase(self, ids: Ids) -> None:
        """Removes ids with their optimizer state. In a `hash_size` table it resets their rows."""
        self._group.store.erase(self._index, self._ids(ids))

    def stats(self) -> dict[str, Any]:
        """The table's size, its balance over its owners, and its traffic. docs/tables.md lists the keys."""
        stats: dict[str, Any] = self._group.store.stats(self._index)
        if self._group.world is None:
            stats |= {"shard_rows": [stats["rows"]], "bytes_sent": 0, "wait_seconds": 0.0}
        return stats | {"shard_balance": balance(stats["shard_rows"]), "cache_hit_rate": hit_rate(stats)}

    def __repr__(self) -> str:
        # Counting a sharded table's rows takes all trainers, and often only one prints the model.
        group, spec = self._group, self._group.specs[self._index]
        if group.world:
            return f"Table(name={spec.name!r}, sharded, dim={spec.dim})"
        rows = len(self) if group.has_changed(self._index) else spec.hash_size or 0
        return f"Table(name={spec.name!r}, rows={rows}, dim={spec.dim})"

    def _ids(self, ids: Ids) -> Any:
        try:
            return integers(_on_host(ids), "ids")
        except Exception as error:
            self._group.fail(error)


def hit_rate(stats: dict[str, Any]) -> float | None:
    return max(1 - stats["cache_misses"] / stats["cache_reads"], 0.0) if stats["cache_reads"] else None


def _on_host(values: Any) -> Tensor:
    if not isinstance(values, Tensor):
        return torch.as_tensor(values, device="cpu")
    return values if values.is_meta else values.cpu()


def balance(rows: Sequence[int]) -> float:
    """The fullest shard's rows over the mean."""
    return max(rows) * len(rows) / sum(rows) if any(rows) else 1.0
