"""A collection's tables: the native store, and the gradient bookkeeping that optimizers share."""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import torch
from torch import Tensor

from hashbag import _engine
from hashbag.devices.accelerator import accelerator_of
from hashbag.devices.lanes import Lane
from hashbag.devices.moving import check_placements, move_rows, move_shards
from hashbag.devices.store import PlacedStore
from hashbag.tables import history
from hashbag.tables.arrays import floats, from_dlpack, integers
from hashbag.tables.config import TableSpec
from hashbag.tables.lookahead import Lookahead
from hashbag.tables.sentinel import RemoteSentinel, Sentinel
from hashbag.tables.wiring import LastWiring

if TYPE_CHECKING:
    from hashbag.ranks.store import ShardedStore
    from hashbag.ranks.world import World


class Listener(Protocol):
    """What a group needs of the optimizers that hold its tables."""

    def reset_signal(self) -> None:
        """The kept gradients were dropped, or have overflowed."""

    def count_replays(self) -> None:
        """Takes note of the steps that CUDA graphs have taken."""

    def follow_tables(self) -> None:
        """They have moved to another device."""

    def unscale_factors(self, group: "TableGroup") -> dict[int, float]:
        """By table, what `GradScaler.unscale_` has asked the kept gradient to be multiplied by."""


class TableGroup:
    """Copies and pickles hold the rows, but neither gradients nor optimizer state."""

    def __init__(
        self,
        specs: Sequence[TableSpec],
        seed: int,
        parameter: torch.nn.Parameter,
        cache_bytes: int = 0,
        store: _engine.Store | None = None,
    ) -> None:
        self.specs = list(specs)
        self.seed = seed
        self.cache_bytes = cache_bytes
        _engine.validate([spec.native() for spec in specs])
        self.accelerator = accelerator_of(parameter.device)
        self.lanes: list[Lane] = []
        """Under an accelerator, once there is a store."""
        check_placements(specs, self.accelerator)
        if store is not None:
            self.store = self.placed(store)
        self.world: World | None = None
        self.lookaheads: list[Lookahead] = []
        self.lookups = self.prefetched_lookups = 0
        self.watch(parameter)
        self.frozen: set[int] = set()
        self.optimizers: weakref.WeakSet[Listener] = weakref.WeakSet()
        # The other groups of the same model, whose gradients one `model.zero_grad()` also clears.
        self.siblings: weakref.WeakSet[TableGroup] = weakref.WeakSet()
        self._wired = LastWiring()

    @functools.cached_property
    def store(self) -> Any:
        """An `_engine.Store`, or a ShardedStore. It is made at first use, so that a `hash_size` table
        which is to be sharded never exists whole."""
        native = _engine.Store([spec.native() for spec in self.specs], self.seed, self.cache_bytes)
        move_rows(native, self.specs, 0, None, self.accelerator)
        return self.placed(native)

    @property
    def native(self) -> _engine.Store:
        """Of local tables."""
        native: _engine.Store = self.store.native if self.accelerator else self.store
        return native

    def placed(self, native: _engine.Store) -> Any:
        """What is to be `store`, for rows that lie where they should. It also sets the lanes."""
        store = self.accelerator and PlacedStore(
            native, self.accelerator, len(self.specs), self.cache_bytes > 0
        )
        self.lanes = store.lanes if store else []
        return store or native

    def watch(self, parameter: torch.nn.Parameter) -> None:
        self.sentinel: Sentinel = (
            RemoteSentinel(parameter, self.accelerator) if self.accelerator else Sentinel(parameter)
        )

    def cold(self, writes: bool, operation: Callable[..., Any], *arguments: Any) -> Any:
        """Runs an operation that reaches local tables other than through `store`."""
        return self.store.cold(writes, operation, *arguments) if self.accelerator else operation(*arguments)

    def seed_of(self, table: int) -> int:
        own = self.specs[table].seed
        return self.seed if own is None else own

    def has_changed(self, table: int) -> bool:
        return "store" in vars(self) and bool(self.store.changed(table))

    def release_store(self) -> None:
        vars(self).pop("store", None)
        self._wired, self.lanes = LastWiring(), []

    def use_store(self, store: "ShardedStore") -> None:
        self.store, self.world = store, store.world
        move_shards(self, None, self.accelerator)
        for table in self.frozen:
            store.set_frozen(table, True)

    def fail(self, error: Exception) -> NoReturn:
        """Raises; on all trainers, if they are waiting for this one to join an operation."""
        if self.world is not None:
            self.world.fail(error)
        raise error

    def wiring(self, keys: list[str]) -> _engine.Wiring:
        return self._wired.of(keys, self.store.wire)

    def ids(self, table: int) -> Tensor:
        return from_dlpack(self.store.ids(table))

    def export(self, table: int) -> tuple[Tensor, Tensor]:
        """A copy of the table: its ids in rising order, and their rows."""
        ids = self.ids(table)
        return ids, from_dlpack(self.store.read(table, integers(ids, "ids")))

    def assign(self, contents: dict[int, tuple[Tensor, Tensor]]) -> None:
        """Replaces tables' ids and rows: all of these, or none."""
        names = {table: f'table "{self.specs[table].name}"' for table in contents}
        try:
            ids = [integers(ids, f"{names[table]}: ids") for table, (ids, _) in contents.items()]
            rows = [floats(rows, f"{names[table]}: rows", 2) for table, (_, rows) in contents.items()]
        except Exception as error:
            self.fail(error)
        self.store.assign(list(contents), ids, rows)

    def trains(self, table: int) -> bool:
        return self.sentinel.parameter.requires_grad and table not in self.frozen

    def set_frozen(self, table: int, frozen: bool) -> None:
        if not frozen and not self.sentinel.parameter.requires_grad:
            # The whole model was frozen; only this table is to thaw.
            for other in range(len(self.specs)):
                self.set_frozen(other, True)
            self.sentinel.parameter.requires_grad_(True)
        self.store.set_frozen(table, frozen)
        (self.frozen.add if frozen else self.frozen.discard)(table)

    def keep_gradients(self, keeper: Any, record: Any, gradients: Sequence[Any]) -> None:
        """Adds one backward pass to what the next step will use. The `keeper` is the store, or a lane."""
        if self.siblings:
            for sibling in self.siblings:
                sibling.start_afresh()
        if self.start_afresh() or (self.sentinel.scaled() and not self.store.has_gradient()):
            self.sentinel.mark()
        if keeper.backward(record, gradients):
            self._signal()

    def start_afresh(self) -> bool:
        """Drops the gradients that torch has cleared. Returns whether the sentinel needs a new mark."""
        if self.accelerator is not None and not self.store.has_gradient():
            return True  # reading the mark might wait
        cleared = self.sentinel.cleared()
        if cleared and self.store.has_gradient():
            self.store.drop_gradients()
            self._signal()
        return cleared

    def _signal(self) -> None:
        for optimizer in self.optimizers:
            optimizer.reset_signal()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableGroup":
        twin = TableGroup(
            self.specs,
            self.seed,
            copy.deepcopy(self.sentinel.parameter, memo),
            self.cache_bytes,
            self.store.copy(),
        )
        twin.frozen = set(self.frozen)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self.world is not None:
            self.store.copy()  # raises
        return {
            "specs": [spec._asdict() for spec in self.specs],
            "seed": self.seed,
            "cache_bytes": self.cache_bytes,
            "parameter": self.sentinel.parameter,
            "frozen": sorted(self.frozen),
            "rows": [self.export(table) for table in range(len(self.specs))],
            "histories": {
                table: history.read(self.store, table, spec)
                for table, spec in enumerate(self.specs)
                if spec.has_policy
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        TableGroup.__init__(
            self,
            [TableSpec(**spec) for spec in state["specs"]],
            state["seed"],
            state["parameter"],
            state.get("cache_bytes", 0),
        )
        contents = dict(enumerate(state["rows"]))
        for table, past in state.get("histories", {}).items():
            ids, rows = contents.pop(table)
            history.restore(self.store, table, self.specs[table], self.seed_of(table), ids, rows, past)
        self.assign(contents)
        for table in state["frozen"]:
            self.set_frozen(table, True)
