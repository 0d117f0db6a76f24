"""The near-memory schedule in one process: the host is the only owner, and the accelerator its trainer."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from hashbag import _engine
from hashbag._engine import Order
from hashbag.tables.stages import stage

Background = Callable[[Callable[[], None]], Any]


class NearMemory:
    """For some of a store's tables, behind ShardedStore's interface. The client keeps their gradients."""

    def __init__(self, store: _engine.Store, tables: list[int]) -> None:
        self.tables = tables
        alone = _engine.Ranks(1, 0, 0)
        self.client = _engine.Client(store, alone, _engine.Exchange.POOLED)
        self._owner = _engine.Owner(store, alone, (True, True))
        self._store = store
        self._operations = 0
        self._lock = threading.Lock()  # threads may look up at once, as in a plain store

    def wire(self, keys: Sequence[str]) -> _engine.Wiring:
        return self._store.wire_chosen(keys, self.tables)

    def route(self, wiring: _engine.Wiring, batch: _engine.Batch, pooled: bool, needs_rows: bool) -> Order:
        with stage("route"):
            return self.client.route(wiring, batch, pooled, needs_rows)

    def fetch(
        self,
        order: Order,
        later: Order | None,
        *,
        pooled: bool,
        training: bool,
        trains: bool,
        needs_rows: bool,
    ) -> list[Any]:
        self._operations += 1
        with self._lock, stage("pool"):
            dispatch, replies = self.client.dispatch(order, later), order.new_replies()
            self.client.confirm(dispatch)
            if now := dispatch.now:
                self._owner.receive(now, training)
            self._owner.serve([(order.ticket, trains)], training, replies)
            if ahead := dispatch.ahead:
                self._owner.receive(ahead, training)
        with stage("merge"):
            return order.merge(training, needs_rows)

    def use_idle_time(self, background: Background) -> None:
        """Until the next operation, that thread runs deferred updates, pools ahead and plans."""
        operation = self._operations

        def task() -> None:
            while self._operations == operation and self._owner.work():
                pass

        background(task)

    def backward(self, order: Order, gradients: Sequence[Any]) -> bool:
        with self._lock:
            self.client.backward(order, gradients)
            return self.client.overflowed(self.tables)

    def weight_gradients(self, order: Order, gradients: Sequence[Any]) -> Any:
        return order.weight_gradients(gradients)

    def squared_norm(self, scales: Sequence[float]) -> float:
        """There is a scale for each table of the store."""
        self._operations += 1
        sent, _ = self.client.pack_norm(self.tables, [scales[table] for table in self.tables])
        self.client.confirm_gradients(self.tables, True)
        return self._owner.squared_norm(sent)

    def begin_step(
        self,
        optimizer: _engine.Optimizer,
        tables: list[int],
        groups: list[dict[str, Any]],
        count: int,
        scale: float,
    ) -> None:
        """Does all that can fail. `finish_step` must follow, also if it raises."""
        self._operations += 1
        sent, _ = self.client.pack_step(tables, groups, count, scale)
        self.client.confirm_gradients(tables, False)
        self._owner.begin_step(sent, optimizer)

    def finish_step(self, tables: list[int], apply: bool) -> None:
        """Leaves for later the updates of rows that the next batch does not read."""
        self._owner.finish_step(apply)
        if apply:
            self.client.drop_gradients(tables)

    def settle(self, for_writing: bool) -> None:
        self._operations += 1
        self._owner.settle(for_writing)
