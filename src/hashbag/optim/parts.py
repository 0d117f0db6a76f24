"""An optimizer's native side: its state and its step, for local or for sharded tables."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hashbag import _engine
from hashbag.ranks import rows
from hashbag.tables.arrays import floats, from_dlpack, integers
from hashbag.tables.group import TableGroup
from hashbag.tables.stages import stage

if TYPE_CHECKING:
    from hashbag.ranks.world import World

Selection = list[tuple[TableGroup, list[int]]]
"""Tables by collection. A position counts through all of them."""
_numbers = itertools.count(1)


class LocalParts:
    """With `like`, it takes over that one's state."""

    def __init__(
        self, selection: Selection, algorithm: _engine.Algorithm, like: "LocalParts | None" = None
    ) -> None:
        self._selection = selection
        self._parts: list[_engine.Optimizer] = (
            like._parts
            if like
            else [
                group.cold(True, _engine.Optimizer, group.native, algorithm, chosen)
                for group, chosen in selection
            ]
        )
        self._places = [
            (part, i)
            for part, (_, chosen) in zip(self._parts, selection, strict=True)
            for i in range(len(chosen))
        ]
        self._number: int = like._number if like else next(_numbers)

    def number(self) -> int:
        """No other optimizer's state has the same."""
        return self._number

    def native(self, position: int) -> tuple[_engine.Optimizer, int]:
        return self._places[position]

    def step(self, groups: list[dict[str, Any]], count: int, scale: float) -> bool:
        """Returns whether there was any gradient."""
        with stage("update"):
            return _engine.step(self._parts, groups, count, scale)

    def overflowed(self) -> bool:
        return any(part.overflowed() for part in self._parts)

    def drop_gradients(self) -> None:
        for part in self._parts:
            part.drop_gradients()

    def read_state(self, position: int, ids: Tensor) -> Tensor:
        part, index = self._places[position]
        group, _ = self._selection[self._parts.index(part)]
        return from_dlpack(group.cold(False, part.read_state, index, integers(ids, "ids")))

    def write_state(self, contents: Sequence[tuple[Tensor, Tensor]]) -> None:
        for part, (group, chosen) in zip(self._parts, self._selection, strict=True):
            own, contents = contents[: len(chosen)], contents[len(chosen) :]
            ids, states = [integers(ids, "ids") for ids, _ in own], [floats(s, "state", 2) for _, s in own]
            group.cold(True, part.write_state, ids, states)


class ShardedParts:
    """Making one is no collective: the owners hear of it when it is first used."""

    def __init__(self, selection: Selection, algorithm: _engine.Algorithm, world: "World") -> None:
        self._world = world
        self._algorithm = algorithm
        self._tables = [group.store.tables[table] for group, chosen in selection for table in chosen]
        self._own = world.shards.new_optimizer(algorithm, self._tables) if world.job.is_trainer else None
        self._number: int | None = None

    def step(self, groups: list[dict[str, Any]], count: int, scale: float) -> bool:
        return self._world.step(self.number(), groups, count, scale)

    def overflowed(self) -> bool:
        """On this rank."""
        return self._world.client.overflowed(self._tables)

    def drop_gradients(self) -> None:
        self._world.client.drop_gradients(self._tables)

    def read_state(self, position: int, ids: Tensor) -> Tensor:
        table = self._tables[position]
        return rows.fetch(self._world, table, ids, "read_state", number=self.number(), position=position)

    def write_state(self, contents: Sequence[tuple[Tensor, Tensor]]) -> None:
        with self._world.checking():
            plain = [
                (from_dlpack(integers(i, "ids")), from_dlpack(floats(s, "state", 2))) for i, s in contents
            ]
        for table, (ids, _) in zip(self._tables, plain, strict=True):
            rows.check_room(self._world, table, ids)
        rows.scatter(self._world, self._tables, plain, "write_state", number=self.number())

    def number(self) -> int:
        """The same on all ranks. The first call is a collective."""
        if self._number is None:
            self._number = self._world.open_optimizer(self, self._own, self._algorithm, self._tables)
        return self._number
