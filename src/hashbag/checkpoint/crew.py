"""Who does the steps of a save or a load: one process, or all ranks. An error on one is raised on all."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from hashbag.checkpoint import schema, shard
from hashbag.checkpoint.subject import Table
from hashbag.ranks.errand import Errand, result_of
from hashbag.ranks.world import World
from hashbag.tables.collection import groups_in, world_of

T = TypeVar("T")
Orders = Sequence[tuple[Table, Any]]


class Alone:
    leads = True
    busy = False
    """Whether a step broke off, so that some rank may still be at it."""

    def checking(self) -> contextlib.AbstractContextManager[None]:
        """For short work on the caller's thread."""
        return contextlib.nullcontext()

    def agree(self, doing: str) -> None:
        """Raises unless all trainers are doing the same."""

    def each(self, task: Callable[[], None]) -> None:
        """Every trainer runs its task."""
        task()

    def lead(self, kind: type[T], task: Callable[[], T]) -> T:
        """The first trainer runs the task, and all get its result."""
        return task()

    def owners(self, step: str, orders: Orders, path: Path | None = None, **common: Any) -> list[list[Any]]:
        """The owners of the tables run a step of `shard`. Gives, for each table, each owner's result."""
        shards = [
            shard.Shard(t.group.store, t.index, t.spec, [s.native() for s in t.states], None, _plain(order))
            for t, order in orders
        ]
        place = {"path": str(path), "rank": 0} if path else {}
        return [[result] for result in _plain(shard.STEPS[step](shards, **place, **common))]


class Together(Alone):
    def __init__(self, world: World) -> None:
        self._world = world
        self.leads = world.job.rank == 0
        self._patience = min(1.0, world.job.timeout.total_seconds() / 8)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        with self._world.checking():
            yield
        self._world.vote("a checkpoint's checks", 0)

    def agree(self, doing: str) -> None:
        self._world.vote(doing, 0)

    def each(self, task: Callable[[], None]) -> None:
        self._run(task)

    def lead(self, kind: type[T], task: Callable[[], T]) -> T:
        return schema.build(kind, self._run(task if self.leads else lambda: None)[0])

    def owners(self, step: str, orders: Orders, path: Path | None = None, **common: Any) -> list[list[Any]]:
        world = self._world
        numbers = [table.group.store.tables[table.index] for table, _ in orders]
        wishes = [
            [number, [state.address() for state in table.states], order]
            for number, (table, order) in zip(numbers, orders, strict=True)
        ]
        request = json.dumps([step, wishes, path and str(path), common], default=schema.fields_of)
        # A memory rank follows the first trainer.
        own = [
            request if world.job.rank == (rank if rank < world.job.trainers else 0) else None
            for rank in range(world.job.size)
        ]
        method = "writing_errand" if step in shard.WRITING else "errand"
        results = [iter(result) for result in self._await(method, own)]
        return [[next(results[rank]) for rank in world.shards.owners(number)] for number in numbers]

    def _run(self, task: Callable[[], Any]) -> list[Any]:
        errand = self._world.shards.running = Errand(task)
        try:
            return self._await("errand", None)
        finally:
            errand.wait()

    def _await(self, method: str, own: list[Any] | None) -> list[Any]:
        """Returns only once all ranks have finished, even if one has failed."""
        outcomes: list[str | None] = [None] * self._world.job.size
        self.busy = True
        while None in outcomes:
            answers = self._world.call(method, own, seconds=self._patience)
            outcomes = [old or new for old, new in zip(outcomes, answers, strict=True)]
            own = None
        self.busy = False
        return [result_of(outcome or "", rank) for rank, outcome in enumerate(outcomes)]


def crew_for(model: torch.nn.Module) -> Alone:
    world = world_of(groups_in(model))
    return Alone() if world is None else Together(world)


def _plain(data: Any) -> Any:
    """As it would be after a trip between ranks."""
    return json.loads(json.dumps(data, default=schema.fields_of))
