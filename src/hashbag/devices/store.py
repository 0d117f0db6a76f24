"""One process's store under a model on an accelerator: its lanes, behind the native store's interface."""

from collections.abc import Callable, Sequence
from typing import Any

from hashbag import _engine
from hashbag.devices.accelerator import Accelerator
from hashbag.devices.lanes import DirectedLane, ExchangeLane, HostLane, Lane
from hashbag.devices.near_memory import NearMemory
from hashbag.devices.resident import ResidentLane

_READERS = {"changed", "copy", "erased", "export_counts", "export_rows", "ids", "read", "saved_as", "steps"}


class PlacedStore:
    """Whatever it does not define is a cold operation, which first brings the native store up to date."""

    def __init__(self, native: _engine.Store, accelerator: Accelerator, count: int, cached: bool) -> None:
        self.native = native
        self.accelerator = accelerator
        self.tables = list(range(count))
        on_host = [t for t in self.tables if not (accelerator.kernels and native.uses_device(t))]
        resident = [t for t in self.tables if t not in on_host and native.can_reside(t)]
        directed = [t for t in self.tables if t not in on_host and t not in resident]
        self.resident = ResidentLane(accelerator, resident, native) if resident else None
        # The schedule's owner takes over all gradients that the store keeps, and all reads of its rows.
        self.schedule = NearMemory(native, on_host) if on_host and not directed and not cached else None
        self.lanes: list[Lane] = [self.resident] if self.resident else []
        if directed:
            self.lanes.append(DirectedLane(accelerator, directed, native))
        if self.schedule:
            self.lanes.append(ExchangeLane(accelerator, on_host, self.schedule))
        elif on_host:
            self.lanes.append(HostLane(accelerator, on_host, native))
        self.keeps_gradients = any(isinstance(lane, HostLane) for lane in self.lanes)
        """Whether the native store itself does."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self.native, name)
        return lambda *arguments: self.cold(name not in _READERS, method, *arguments)

    def cold(self, writes: bool, operation: Callable[..., Any], *arguments: Any) -> Any:
        if self.resident:
            if self.accelerator.capturing():
                raise RuntimeError("a CUDA graph can capture lookups and steps, but no other use of a table")
            self.accelerator.follow_stream()
            self.resident.native.pull()
        if self.schedule:
            self.schedule.settle(False)
        try:
            return operation(*arguments)
        finally:
            if writes and self.schedule:
                self.schedule.settle(True)
            if writes and self.resident and self.resident.native.captured():
                self.resident.native.push()

    def close(self) -> None:
        """Before the tables move. Lookups that await their backward pass may still hold a lane."""
        self.cold(True, lambda: None)
        if self.resident:
            del self.resident.native

    def stats(self, table: int) -> dict[str, Any]:
        stats: dict[str, Any] = self.cold(False, self.native.stats, table)
        if self.resident and table in self.resident.tables:
            stats["index_bytes"] += self.resident.native.index_bytes(table)
        return stats

    def set_frozen(self, table: int, frozen: bool) -> None:
        self.cold(True, self.native.set_frozen, table, frozen)
        if frozen:
            self.drop_lanes_gradients([table])

    def has_gradient(self) -> bool:
        return bool(
            (self.resident and self.resident.native.has_gradient(self.tables))
            or (self.schedule and self.schedule.client.has_gradient(self.tables))
            or (self.keeps_gradients and self.native.has_gradient())
        )

    def drop_gradients(self) -> None:
        self.native.drop_gradients()
        self.drop_lanes_gradients(self.tables)

    def drop_lanes_gradients(self, tables: list[int]) -> None:
        """Those that the native store does not keep."""
        if self.schedule:
            self.schedule.client.drop_gradients(tables)
        if self.resident:
            self.accelerator.follow_stream()
            self.resident.native.drop_gradients(tables)
            self.resident.release_gradients()

    def scale_gradients(self, scale: float) -> None:
        self.native.scale_gradients(scale)
        if self.schedule:
            self.schedule.client.scale_gradients(self.tables, scale)
        if self.resident:
            self.accelerator.follow_stream()
            self.resident.native.scale_gradients(scale)

    def squared_gradient_norm(self, scales: Sequence[float]) -> float:
        if self.accelerator.kernels:
            self.accelerator.follow_stream()
        squares = self.native.squared_gradient_norm(scales) if self.keeps_gradients else 0.0
        if self.schedule:
            squares += self.schedule.squared_norm(scales)
        if self.resident:
            self.resident.before_reading_gradients()
            squares += self.resident.native.squared_gradient_norm(scales)
        return squares
