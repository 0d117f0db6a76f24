"""Copies between the host and an accelerator, through reused pinned buffers on a side stream."""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from hashbag.devices.accelerator import Accelerator

_ALIGNMENT = 64
# One is filled while the other is still being read.
_BUFFERS = 2


@dataclasses.dataclass
class _Buffer:
    memory: Tensor
    copied: Any = None
    """The event after the last copy that used it."""


class Crossing:
    """Any thread may use it. Tensors that are on the right side already, and None, pass through."""

    def __init__(self, accelerator: "Accelerator") -> None:
        self._accelerator = accelerator
        self._idle: collections.deque[_Buffer] = collections.deque()
        self._lock = threading.Lock()

    @functools.cached_property
    def _side(self) -> Any:
        return self._accelerator.new_stream()

    def up(self, tensors: Sequence[Any]) -> list[Any]:
        """Copies that the current stream may use. The caller does not wait, and may reuse the originals."""
        accelerator, results = self._accelerator, list(tensors)
        chosen = [i for i, tensor in enumerate(tensors) if isinstance(tensor, Tensor) and tensor.is_cpu]
        if not chosen or not accelerator.has_streams:
            return [t.detach().to(accelerator.device) if i in chosen else t for i, t in enumerate(tensors)]
        current, side = accelerator.current_stream(), self._side
        with self._staging([tensors[i] for i in chosen]) as (buffer, staged):
            with accelerator.using(side):
                for i, pinned in zip(chosen, staged, strict=True):
                    pinned.copy_(tensors[i].detach())
                    # From the side stream's own pool, so that no earlier work can still be using the memory.
                    results[i] = torch.empty(pinned.shape, dtype=pinned.dtype, device=accelerator.device)
                    results[i].copy_(pinned, non_blocking=True).record_stream(current)
            buffer.copied = side.record_event()
            current.wait_event(buffer.copied)
        return results

    @contextlib.contextmanager
    def down(self, tensors: Sequence[Any]) -> Iterator[list[Any]]:
        """Waits for the current stream's work so far. The copies are good until the block ends."""
        accelerator, results = self._accelerator, list(tensors)
        chosen = [
            i for i, t in enumerate(tensors) if isinstance(t, Tensor) and t.device == accelerator.device
        ]
        if not chosen or not accelerator.has_streams:
            yield [t.detach().cpu() if i in chosen else t for i, t in enumerate(tensors)]
            return
        side = self._side
        with self._staging([tensors[i] for i in chosen]) as (buffer, staged):
            side.wait_stream(accelerator.current_stream())
            with accelerator.using(side):
                for i, pinned in zip(chosen, staged, strict=True):
                    results[i] = pinned.copy_(tensors[i].detach(), non_blocking=True)
            buffer.copied = side.record_event()
            buffer.copied.synchronize()
            yield results

    @contextlib.contextmanager
    def _staging(self, tensors: Sequence[Tensor]) -> Iterator[tuple[_Buffer, list[Tensor]]]:
        """A buffer that no copy is using, and in it a contiguous tensor like each of `tensors`."""
        sizes = [tensor.numel() * tensor.itemsize for tensor in tensors]
        spans = [size + -size % _ALIGNMENT for size in sizes]
        with self._lock:
            buffer = self._idle.popleft() if len(self._idle) >= _BUFFERS else None
        if buffer and buffer.copied is not None and not buffer.copied.query():
            buffer.copied.synchronize()
        if buffer is None or len(buffer.memory) < sum(spans):
            with torch.inference_mode(False):
                buffer = _Buffer(self._accelerator.pinned(1 << max(sum(spans) - 1, _ALIGNMENT).bit_length()))
        parts = buffer.memory[: sum(spans)].split(spans)
        staged = [
            part[:size].view(tensor.dtype).view(tensor.shape)
            for part, size, tensor in zip(parts, sizes, tensors, strict=True)
        ]
        try:
            yield buffer, staged
        finally:
            with self._lock:
                self._idle.append(buffer)
