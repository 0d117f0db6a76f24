"""The lane of tables whose index is on the GPU too, so that no lookup or step involves the host."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hashbag import _engine
from hashbag.devices.accelerator import Accelerator
from hashbag.devices.lanes import Done, Gradients, Lane, Request, filled
from hashbag.jagged import KeyedJaggedTensor
from hashbag.tables.arrays import INT32_OR_64, INT64, as_floats, as_integers, gradient, ids_per_key

if TYPE_CHECKING:
    from hashbag.tables.group import TableGroup

# A gradient this large is read where it lies. A smaller one is copied, since it may share memory with a
# parameter's, which clipping rewrites.
_BORROWED_BYTES = 1 << 24


class _Borrowed(NamedTuple):
    tensor: Tensor
    version: int
    stream: int


class ResidentLane(Lane):
    reads_ids_on_host = False

    def __init__(self, accelerator: Accelerator, tables: list[int], store: _engine.Store) -> None:
        super().__init__(accelerator, tables, store)
        accelerator.follow_stream()
        self.native = _engine.Resident(store, tables)
        self._borrowed: list[_Borrowed] = []

    def run(self, group: "TableGroup", request: Request) -> Done:
        accelerator, (features, parts, kind, training, trains) = self.accelerator, request
        wiring, device = self._wiring(kind.keys), accelerator.device
        bounds = "offsets" if parts.is_offsets else "lengths"
        tensors = [
            as_integers(parts.ids, "ids", INT64, device),
            as_integers(parts.bounds, bounds, INT32_OR_64, device),
            None if parts.weights is None else as_floats(parts.weights, "weights", 1, device),
        ]
        counts = None
        if not kind.pooled:
            counts = ids_per_key(features)
        elif type(features) is KeyedJaggedTensor and not accelerator.capturing():
            # They only tighten the bound on a step's new rows, and a graph's later batches may have others.
            counts = features.length_per_key_or_none()
        ids, lengths, weights = map(accelerator.capsule, accelerator.crossing.up(tensors))
        record = self.native.begin(
            wiring,
            _engine.DeviceBatch(ids, lengths, parts.is_offsets, weights, parts.samples),
            counts,
            kind.pooled,
            training,
            trains or kind.needs_rows,
        )
        return Done(filled(accelerator, record, lambda out: self.native.run(record, out)), record)

    def backward(self, record: Any, gradients: Gradients) -> bool:
        dense = [gradient(each) for each in gradients]
        given = [each for each in dense if each is not None]
        borrows = sum(each.numel() for each in given) * torch.float32.itemsize >= _BORROWED_BYTES
        borrows = borrows and not any(each.is_inference() for each in given)  # these count no edits
        stream = self.accelerator.follow_stream()
        self.native.backward(record, [self.accelerator.capsule(each) for each in dense], borrows)
        if borrows:
            self._borrowed += [_Borrowed(each, each._version, stream) for each in given]
        return False

    def weight_gradients(self, record: Any, gradients: Gradients) -> Tensor:
        accelerator = self.accelerator
        dense = [gradient(each) for each in gradients]
        out = torch.empty(record.ids, dtype=torch.float32, device=accelerator.device)
        accelerator.follow_stream()
        self.native.weight_gradients(record, list(map(accelerator.capsule, dense)), accelerator.capsule(out))
        return out

    def before_reading_gradients(self) -> None:
        stream = self.accelerator.follow_stream()
        for borrowed in self._borrowed:
            if borrowed.tensor._version != borrowed.version:
                raise RuntimeError(
                    "the gradient of a lookup's output was changed in place between backward() and step(). "
                    "Tables on a GPU read a large gradient where it lies; give backward() a copy"
                )
            if borrowed.stream != stream:
                borrowed.tensor.record_stream(self.accelerator.current_stream())

    def release_gradients(self) -> None:
        """Call when some were used up or dropped."""
        if self._borrowed and not self.native.has_gradient(self.tables):
            self._borrowed.clear()
