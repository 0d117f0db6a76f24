"""An optimizer's native side, for local tables of which some are under a model on an accelerator."""

import itertools
from typing import Any, NamedTuple

from hashbag import _engine
from hashbag.devices.store import PlacedStore
from hashbag.optim.parts import LocalParts, Selection
from hashbag.tables.group import TableGroup
from hashbag.tables.stages import stage


class _Part(NamedTuple):
    group: TableGroup
    tables: list[int]
    native: _engine.Optimizer
    positions: slice
    """Among the parameter groups."""

    @property
    def store(self) -> PlacedStore | None:
        return self.group.store if self.group.accelerator else None


class PlacedParts(LocalParts):
    def __init__(
        self, selection: Selection, algorithm: _engine.Algorithm, like: LocalParts | None = None
    ) -> None:
        super().__init__(selection, algorithm, like)
        ends = itertools.accumulate(len(chosen) for _, chosen in selection)
        self._all = [
            _Part(group, chosen, native, slice(end - len(chosen), end))
            for (group, chosen), native, end in zip(selection, self._parts, ends, strict=True)
        ]
        # By native optimizer, the last step number that the host has given to its GPU or read from it.
        self._seen: dict[_engine.Optimizer, int] = {}

    def step(self, groups: list[dict[str, Any]], count: int, scale: float) -> bool:
        """The host's tables step together or not at all. What only a GPU can find wrong is raised later."""
        resident = []
        for part in self._all:
            if (store := part.store) and store.accelerator.kernels:
                store.accelerator.follow_stream()
            if store and store.resident and store.resident.native.has_gradient(part.tables):
                store.resident.before_reading_gradients()
                resident.append((part, store.resident))
        with stage("update"):
            stepped = self._step_on_host(groups, count, scale)
            for part, lane in resident:
                lane.native.step(part.native, groups[part.positions], count, scale)
                lane.release_gradients()
                self._seen[part.native] = count
        return stepped or bool(resident)

    def _step_on_host(self, groups: list[dict[str, Any]], count: int, scale: float) -> bool:
        plain = [part for part in self._all if not part.store or part.store.keeps_gradients]
        begun, stepped, apply = [], False, False
        try:
            for part in self._all:
                if (schedule := part.store and part.store.schedule) and schedule.client.has_gradient(
                    part.tables
                ):
                    begun.append((part, schedule))
                    schedule.begin_step(part.native, part.tables, groups[part.positions], count, scale)
            if plain:
                settings = [group for part in plain for group in groups[part.positions]]
                stepped = _engine.step([part.native for part in plain], settings, count, scale)
            apply = True
        finally:
            for part, schedule in begun:
                schedule.finish_step(part.tables, apply)
        for part, schedule in begun:
            if part.group.lookaheads:
                schedule.use_idle_time(part.group.lookaheads[-1].background)
            else:
                schedule.settle(False)
        return stepped or bool(begun)

    def overflowed(self) -> bool:
        """As far as the host knows."""
        return super().overflowed() or any(
            part.store and part.store.schedule and part.store.schedule.client.overflowed(part.tables)
            for part in self._all
        )

    def overflowed_on_device(self) -> bool:
        """Waits for it."""
        for part in self._all:
            if part.store and (lane := part.store.resident):
                lane.before_reading_gradients()
                if lane.native.overflowed(part.tables):
                    return True
        return False

    def drop_gradients(self) -> None:
        super().drop_gradients()
        for part in self._all:
            if part.store:
                part.store.drop_lanes_gradients(part.tables)

    def replayed(self) -> int:
        """The steps that CUDA graphs have taken since the last call, less those that were only captured."""
        changes = []
        for part in self._all:
            lane = part.store and part.store.resident
            if (
                lane
                and part.native in self._seen
                and lane.native.captured()
                and not lane.accelerator.capturing()
            ):
                lane.accelerator.follow_stream()
                last = lane.native.last_step(part.native)
                changes.append(last - self._seen[part.native])
                self._seen[part.native] = last
        return max(changes, key=abs, default=0)
