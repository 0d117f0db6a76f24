"""A lane is those tables of a collection that are looked up together. In these the host finds the rows."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hashbag import _engine
from hashbag.devices.accelerator import Accelerator
from hashbag.tables.arrays import Parts, capsules, from_dlpack, gradient, host_batch
from hashbag.tables.lookahead import Kind, Lookahead, Prepared, take_prepared
from hashbag.tables.stages import stage
from hashbag.tables.wiring import LastWiring

if TYPE_CHECKING:
    from hashbag.tables.group import TableGroup

Gradients = Sequence[Tensor | None]


class Request(NamedTuple):
    features: Any
    parts: Parts
    kind: Kind
    training: bool
    trains: bool


class Done(NamedTuple):
    outputs: list[Tensor]
    record: Any
    prefetched: bool = False


class Lane:
    """Outputs and gradients are on the accelerator."""

    reads_ids_on_host = True

    def __init__(self, accelerator: Accelerator, tables: list[int], store: Any) -> None:
        self.accelerator = accelerator
        self.tables = tables
        self._store = store
        self._wired = LastWiring()

    def prepare(self, content: _engine.Batch, kind: Kind, trains: bool) -> Prepared:
        """Does ahead of time, on any thread, the part of a lookup that no step can make stale."""
        raise NotImplementedError

    def run(self, group: "TableGroup", request: Request) -> Done:
        raise NotImplementedError

    def backward(self, record: Any, gradients: Gradients) -> bool:
        """Returns whether a kept gradient is known to have overflowed."""
        with self._for_engine(gradients) as given:
            return bool(self._store.backward(record, given))

    def weight_gradients(self, record: Any, gradients: Gradients) -> Tensor:
        """On either side."""
        with self._for_engine(gradients) as given:
            return from_dlpack(self._store.weight_gradients(record, given))

    def _wiring(self, keys: tuple[str, ...]) -> _engine.Wiring:
        return self._wired.of(list(keys), self._wire)

    def _wire(self, keys: list[str]) -> _engine.Wiring:
        wiring: _engine.Wiring = self._store.wire_chosen(keys, self.tables)
        return wiring

    @contextlib.contextmanager
    def _for_engine(self, gradients: Gradients) -> Iterator[list[Any]]:
        with self.accelerator.crossing.down([gradient(each) for each in gradients]) as on_host:
            yield capsules(on_host)

    @contextlib.contextmanager
    def _begun(self, group: "TableGroup", request: Request) -> Iterator[tuple[Any, Lookahead | None]]:
        """The lookup's early work, and the lookahead that it came from, if any."""
        kind, parts = request.kind, request.parts
        with contextlib.ExitStack() as stack:
            try:
                on_host = stack.enter_context(self.accelerator.crossing.down(parts[:3]))
                batch = host_batch(Parts(*on_host, *parts[3:]))  # type: ignore[call-arg]
                work, lookahead = take_prepared(group.lookaheads, kind, batch, request.trains)
                if work is None:
                    work = self._begin(batch, request)
            except Exception as error:
                group.fail(error)
            yield work, lookahead

    def _begin(self, batch: _engine.Batch, request: Request) -> Any:
        raise NotImplementedError

    def _up(self, outputs: list[Any]) -> list[Tensor]:
        with stage("copy_vectors"):
            return self.accelerator.crossing.up([from_dlpack(output) for output in outputs])


class HostLane(Lane):
    """The host pools and updates, in a collection that cannot run the near-memory schedule."""

    def prepare(self, content: _engine.Batch, kind: Kind, trains: bool) -> Prepared:
        return Prepared(
            kind, content, self._store.prepare(self._wiring(kind.keys), content, kind.pooled, trains)
        )

    def run(self, group: "TableGroup", request: Request) -> Done:
        with self._begun(group, request) as (record, lookahead), stage("pool"):
            return Done(self._finish(record, request.training), record, lookahead is not None)

    def _begin(self, batch: _engine.Batch, request: Request) -> Any:
        kind = request.kind
        return self._store.begin(
            self._wiring(kind.keys), batch, kind.pooled, request.trains or kind.needs_rows
        )

    def _finish(self, record: Any, training: bool) -> list[Tensor]:
        return self._up(self._store.finish(record, training))


class DirectedLane(HostLane):
    """The rows, or their cache, are on the accelerator, which does the arithmetic."""

    def _finish(self, record: Any, training: bool) -> list[Tensor]:
        return filled(self.accelerator, record, lambda out: self._store.finish_into(record, training, out))

    @contextlib.contextmanager
    def _for_engine(self, gradients: Gradients) -> Iterator[list[Any]]:
        dense = [gradient(each) for each in gradients]
        self.accelerator.follow_stream()
        yield [self.accelerator.capsule(each) for each in dense]


class ExchangeLane(Lane):
    """Its store is a ShardedStore, or one process's NearMemory. Their vectors are in host memory."""

    def prepare(self, content: _engine.Batch, kind: Kind, trains: bool) -> Prepared:
        return Prepared(kind, content, self._route(content, kind))

    def run(self, group: "TableGroup", request: Request) -> Done:
        kind = request.kind
        with self._begun(group, request) as (order, lookahead):
            outputs = self._store.fetch(
                order,
                lookahead and lookahead.announce(kind),
                pooled=kind.pooled,
                training=request.training,
                trains=request.trains,
                needs_rows=kind.needs_rows,
            )
        uploaded = self._up(outputs)
        if lookahead:
            self._store.use_idle_time(lookahead.background)
        return Done(uploaded, order, lookahead is not None)

    def _wire(self, keys: list[str]) -> _engine.Wiring:
        wiring: _engine.Wiring = self._store.wire(keys)
        return wiring

    def _begin(self, batch: _engine.Batch, request: Request) -> Any:
        return self._route(batch, request.kind)

    def _route(self, batch: _engine.Batch, kind: Kind) -> Any:
        return self._store.route(self._wiring(kind.keys), batch, kind.pooled, kind.needs_rows)


def filled(accelerator: Accelerator, record: Any, write: Callable[[Any], None]) -> list[Tensor]:
    """A lookup's outputs, in memory of torch's that `write` fills on the current stream."""
    floats, matrices = record.matrices()
    values = torch.empty(floats, dtype=torch.float32, device=accelerator.device)
    accelerator.follow_stream()
    write(accelerator.capsule(values))
    # As views of one tensor, autograd would not let the caller change them in place.
    return [values[at : at + rows * columns].view(rows, columns).data for at, rows, columns in matrices]
