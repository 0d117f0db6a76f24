"""One collection's sharded tables, behind the interface of the engine's local store."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from hashbag import _engine
from hashbag.ranks import rows
from hashbag.ranks.world import World
from hashbag.tables.arrays import from_dlpack, integers
from hashbag.tables.stages import stage

Capsule = Any


class ShardedStore:
    """Its tables are consecutive among the model's. Gradients stay on the trainer until a step or a norm."""

    def __init__(self, world: World, first: int, count: int) -> None:
        self.world = world
        self.tables = list(range(first, first + count))
        self._client = world.client
        self._frozen: set[str] = set()

    def wire(self, keys: Sequence[str]) -> _engine.Wiring:
        return self.world.shards.store.wire_some(keys, self.tables[0], len(self.tables))

    def route(
        self, wiring: _engine.Wiring, batch: _engine.Batch, pooled: bool, needs_rows: bool
    ) -> _engine.Order:
        with stage("route"):
            return self._client.route(wiring, batch, pooled, needs_rows)

    def fetch(
        self,
        order: _engine.Order,
        later: _engine.Order | None,
        *,
        pooled: bool,
        training: bool,
        trains: bool,
        needs_rows: bool,
    ) -> list[Capsule]:
        """Completes a lookup with the other trainers."""
        doing = (
            "a pooled" if pooled else "an unpooled",
            f' lookup in the collection of table "{self.world.shards.specs[self.tables[0]].name}" in ',
            "training mode" if training else "eval mode",
            f" with {sorted(self._frozen)} frozen" if self._frozen else "",
        )
        self.world.lookup(order, later, doing, training, trains)
        with stage("merge"):
            return order.merge(training, needs_rows)

    def use_idle_time(self, background: Callable[[Callable[[], None]], Any]) -> None:
        if self.world.owns_rows:
            background(self.world.use_idle_time())

    def backward(self, order: _engine.Order, gradients: Sequence[Capsule | None]) -> bool:
        self._client.backward(order, gradients)
        return self._client.overflowed(self.tables)

    def weight_gradients(self, order: _engine.Order, gradients: Sequence[Capsule | None]) -> Capsule:
        return order.weight_gradients(gradients)

    def has_gradient(self) -> bool:
        return self._client.has_gradient(self.tables)

    def drop_gradients(self) -> None:
        self._client.drop_gradients(self.tables)

    def scale_gradients(self, scale: float) -> None:
        self._client.scale_gradients(self.tables, scale)

    def set_frozen(self, table: int, frozen: bool) -> None:
        number = self.tables[table]
        self.world.shards.store.set_frozen(number, frozen)
        (self._frozen.add if frozen else self._frozen.discard)(self.world.shards.specs[number].name)
        if frozen:
            self._client.drop_gradients([number])

    def ids(self, table: int) -> Capsule:
        return to_dlpack(rows.all_ids(self.world, self.tables[table]))

    def read(self, table: int, ids: Capsule) -> Capsule:
        number = self.tables[table]
        return to_dlpack(rows.fetch(self.world, number, from_dlpack(ids), "read", table=number))

    def write(self, table: int, ids: Capsule, values: Capsule) -> None:
        rows.write(self.world, self.tables[table], from_dlpack(ids), from_dlpack(values))

    def erase(self, table: int, ids: Capsule) -> None:
        rows.erase(self.world, self.tables[table], from_dlpack(ids))

    def assign(self, tables: Sequence[int], ids: Sequence[Capsule], values: Sequence[Capsule]) -> None:
        numbers = [self.tables[table] for table in tables]
        contents = list(zip(map(from_dlpack, ids), map(from_dlpack, values), strict=True))
        with self.world.checking():
            for number, (its_ids, its_rows) in zip(numbers, contents, strict=True):
                rows.check_shape(self.world, number, its_ids, its_rows)
                self.world.shards.store.check_replacement(number, integers(its_ids, "ids"))
        rows.scatter(self.world, numbers, contents, "assign", tables=numbers)

    def stats(self, table: int) -> dict[str, Any]:
        number = self.tables[table]
        answers = self.world.call("stats", tables=[number])
        shards = [answer["tables"][0] for answer in answers]
        return {name: sum(shard[name] for shard in shards) for name in shards[0]} | {
            "dim": shards[0]["dim"],
            "shard_rows": [shards[rank]["rows"] for rank in self.world.shards.owners(number)],
            "wait_seconds": max(a["traffic"]["wait_seconds"] for a in answers[: self.world.job.trainers]),
        }

    def copy(self) -> NoReturn:
        raise RuntimeError(
            "sharded tables cannot be copied or pickled; use state_dict() on all trainers together"
        )
