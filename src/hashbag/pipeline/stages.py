"""The background stages: one thread loads batches, and another copies them to the device and plans them."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from hashbag import _engine
from hashbag.devices.accelerator import accelerator_of
from hashbag.pipeline.batches import cloned, is_keyed, keyed_leaves, map_leaves, may_refill, moved
from hashbag.pipeline.planner import Planner, Wishes
from hashbag.tables.collection import Collection
from hashbag.tables.lookahead import Prepared
from hashbag.tables.stages import stage

# A loader that is stuck, as on an empty queue, is left behind after this long.
_PATIENCE_SECONDS = 5


@dataclasses.dataclass
class Ready:
    batch: Any
    prepared: list[list[Prepared]]
    """By collection."""


@dataclasses.dataclass
class _Request:
    wishes: list[Wishes]
    ready: "Future[Ready | None]" = dataclasses.field(default_factory=Future)
    """None once the loader has run out."""
    watched: dict[str, threading.Event] = dataclasses.field(default_factory=dict)
    """Under a profiler, each stage's end. By default it sees only the caller, who waits for them by name."""

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        with stage(name):
            yield
        if name in self.watched:
            self.watched[name].set()

    def finish(self, outcome: Ready | BaseException | None) -> None:
        for end in self.watched.values():
            end.set()
        if isinstance(outcome, BaseException):
            self.ready.set_exception(outcome)
        else:
            self.ready.set_result(outcome)

    def wait(self) -> Ready | None:
        for name, end in self.watched.items():
            with stage(name):
                end.wait()
        return self.ready.result()


class Stages:
    def __init__(
        self, tables: Iterable[Collection], batches: Iterable[Any], device: torch.device | None
    ) -> None:
        self._source = iter(batches)
        self._refillable = may_refill(batches)
        self._cores = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        )
        self._accelerator = accelerator = device and accelerator_of(device)
        self._device = accelerator.device if accelerator else device  # another thread has another current one
        self._stream = accelerator.new_stream() if accelerator and accelerator.has_streams else None
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "hashbag-plan", _run_serially)
        self.planners = [Planner(collection, self._plan_in_background) for collection in tables]
        self._early_stage = "route" if any(planner.group.world for planner in self.planners) else "plan"
        self._requests: collections.deque[_Request] = collections.deque()
        self._unloaded: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._stopped = False
        self._loader = threading.Thread(target=self._load, name="hashbag-load", daemon=True)
        self._loader.start()

    def request(self) -> None:
        """Starts on one more batch."""
        # With no core to spare, planning local lookups early would only hold up torch's threads.
        crowded = self._accelerator is None and torch.get_num_threads() >= max(self._cores, 2)
        request = _Request(
            [
                {} if crowded and not (p.group.world or p.group.accelerator) else p.wishes
                for p in self.planners
            ]
        )
        if torch._C._autograd._profiler_enabled():
            for name in ("load", *(["copy"] if self._device else []), self._early_stage):
                request.watched[name] = threading.Event()
        self._requests.append(request)
        self._unloaded.put(request)

    def take(self) -> Ready | None:
        """The oldest batch that was requested. Raises what its loader raised."""
        with stage("wait_for_batch"):
            ready = self._requests.popleft().wait()
        if ready and self._accelerator and self._stream is not None:
            current = self._accelerator.current_stream()
            map_leaves(lambda leaf: self._hand_over(leaf, current), ready.batch)
        return ready

    def peek(self) -> Ready | None:
        """The oldest batch, if it is there already."""
        future = self._requests[0].ready if self._requests else None
        return future.result() if future and future.done() and not future.exception() else None

    def on_device(self, batch: Any) -> Any:
        """All but the ids that the host looks up."""
        device = self._device
        return (
            batch
            if device is None
            else map_leaves(lambda x: x if self._feeds_tables(x) else moved(x, device), batch)
        )

    def close(self) -> None:
        self._stopped = True
        self._unloaded.put(None)
        # The garbage collector may get here on one of the stages' own threads.
        waits = not threading.current_thread().name.startswith("hashbag-")
        if waits:
            self._loader.join(_PATIENCE_SECONDS)
        self._worker.shutdown(wait=waits, cancel_futures=True)
        self._requests.clear()
        self._source = iter(())  # a DataLoader's workers end with its iterator

    def _plan_in_background(self, task: Callable[[], None]) -> None:
        """If it fails, the next operation meets the same fault, or does the work itself."""
        with stage("plan"):
            self._worker.submit(_Request([]).stage("plan")(task))

    def _copying(self) -> contextlib.AbstractContextManager[Any]:
        if self._accelerator and self._stream is not None:
            self._accelerator.make_current()
            return self._accelerator.using(self._stream)
        return contextlib.nullcontext()

    def _feeds_tables(self, leaf: Any) -> bool:
        return is_keyed(leaf) and any(planner.reads_on_host(leaf) for planner in self.planners)

    def _hand_over(self, leaf: Any, stream: torch.Stream) -> None:
        if hasattr(leaf, "record_stream") and not self._feeds_tables(leaf):
            leaf.record_stream(stream)

    def _load(self) -> None:
        _run_serially()
        ended = False
        while (request := self._unloaded.get()) and not self._stopped:
            try:
                with request.stage("load"):
                    batch = _END if ended else next(self._source, _END)
                    if self._refillable:
                        batch = map_leaves(cloned, batch)
                if ended := batch is _END:
                    request.finish(None)
                else:
                    self._worker.submit(self._plan, request, batch)
            except BaseException as error:
                ended = True
                request.finish(error)

    def _plan(self, request: _Request, batch: Any) -> None:
        try:
            if self._device:
                with request.stage("copy"), self._copying():
                    batch = self.on_device(batch)
            with request.stage(self._early_stage):
                leaves = keyed_leaves(batch)
                prepared = [
                    p.prepare(leaves, wishes) for p, wishes in zip(self.planners, request.wishes, strict=True)
                ]
            if self._stream is not None:
                self._stream.synchronize()
        except BaseException as error:
            request.finish(error)
        else:
            request.finish(Ready(batch, prepared))


_END: Any = object()


def _run_serially() -> None:
    torch.get_num_threads()  # torch sets a new thread's count on first use, and would undo ours
    _engine.run_serially()
