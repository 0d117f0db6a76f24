"""Pairs a model's table and its optimizers with the saved ones, and refuses those that do not fit."""

import math
from typing import Any

from hashbag.checkpoint import trees
from hashbag.checkpoint.errors import CheckpointError
from hashbag.checkpoint.records import TableEntry
from hashbag.checkpoint.subject import State, Table
from hashbag.checkpoint.tensors import Unpacker
from hashbag.ranks.shards import title

_NUMBERS = ("lr", "eps", "weight_decay", "initial_accumulator_value")


class Match:
    def __init__(self, table: Table, entry: TableEntry, unpacker: Unpacker, strict: bool) -> None:
        self.table, self.entry = table, entry
        self._name = f'table "{entry.name}"'
        self._check_config()
        self.columns: list[int | None] = []
        """For each of the table's optimizers, its place among the saved ones."""
        self._restored: list[tuple[State, int, dict[str, Any]]] = []
        for state in table.states:
            self.columns.append(column := self._column_of(state, strict))
            if column is not None:
                saved = entry.optimizers[column]
                group = trees.decode(saved.group, f"parameter group of {self._name}", unpacker)
                if saved.width != state.width or not _is_group(group, state, entry.name):
                    raise CheckpointError(f"the saved optimizer of {self._name} is unsound")
                self._restored.append((state, saved.step, group))

    def is_exact(self) -> bool:
        """Whether the loaded table will be the saved one, so that a delta can build on that."""
        in_order = self.columns == list(range(len(self.entry.optimizers)))
        return in_order and self.table.layout() == self.entry.layout()

    def restore_optimizers(self) -> None:
        for state, step, group in self._restored:
            state.optimizer._count = step
            state.group.update(group)

    @staticmethod
    def check_steps(matches: list["Match"]) -> None:
        """An optimizer has one step count."""
        first: dict[object, tuple[int, str]] = {}
        for match in matches:
            for state, step, _ in match._restored:
                count, name = first.setdefault(state.optimizer, (step, match._name))
                if step != count:
                    raise CheckpointError(
                        f"one optimizer now trains {name} and {match._name}, but theirs were saved after "
                        f"{count} and {step} steps"
                    )

    def _check_config(self) -> None:
        spec, saved = self.table.spec, self.entry.config
        for field, own in (("embedding_dim", spec.dim), ("hash_size", spec.hash_size)):
            if own != getattr(saved, field):
                raise CheckpointError(
                    f"{self._name} has {field}={own}, but was saved with {field}={getattr(saved, field)}"
                )
        if spec.row_limit is not None and self.entry.rows > spec.row_limit:
            raise CheckpointError(
                f"{self._name} has max_rows={spec.max_rows}, but was saved with {self.entry.rows} rows"
            )

    def _column_of(self, state: State, strict: bool) -> int | None:
        saved = [optimizer.algorithm for optimizer in self.entry.optimizers]
        for column, algorithm in enumerate(saved):
            if algorithm == state.algorithm and column not in self.columns:
                return column
        if saved or strict:
            kinds = " and ".join(title(algorithm.upper()) for algorithm in saved) or "no optimizer"
            raise CheckpointError(
                f"{self._name} has the optimizer {title(state.algorithm.upper())}, but was saved with "
                f"{kinds}; leave it out of the load to start it afresh"
            )
        return None


def _is_group(group: Any, state: State, name: str) -> bool:
    if type(group) is not dict or group.get("table") != name or "params" in group:
        return False
    try:
        numbers = [group[key] for key in _NUMBERS if key in state.group]
        numbers += [group["betas"][0], group["betas"][1]] if "betas" in state.group else []
        return not any(map(math.isnan, numbers))
    except (TypeError, LookupError, ValueError, OverflowError, RuntimeError):
        return False
