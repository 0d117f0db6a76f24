"""What both jagged tensors are made of: flat values, cut into bags by lengths or offsets."""

import copy
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Device = torch.device | str | int
_Self = TypeVar("_Self", bound="Bags")


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each bag starts, then where the last one ends, as int64."""
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int64), (1, 0))


class Bags:
    """Holds the caller's tensors as given and caches nothing, so they may be refilled in place."""

    _values: Tensor
    _weights: Tensor | None
    _lengths: Tensor | None
    _offsets: Tensor | None

    def values(self) -> Tensor:
        return self._values

    def weights(self) -> Tensor:
        if self._weights is None:
            raise ValueError(f"this {type(self).__name__} has no weights; weights_or_none() allows for that")
        return self._weights

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def lengths(self) -> Tensor:
        """The length of each bag."""
        if self._lengths is not None:
            return self._lengths
        if self._offsets is None:
            raise ValueError(f"this {type(self).__name__} has neither lengths nor offsets")
        return self._offsets[1:] - self._offsets[:-1]

    def lengths_or_none(self) -> Tensor | None:
        """The lengths that the constructor was given."""
        return self._lengths

    def offsets(self) -> Tensor:
        """Where each bag starts, then where the last one ends."""
        if self._offsets is not None:
            return self._offsets
        lengths = self.lengths()
        offsets = offsets_of(lengths)
        return offsets.int() if lengths.dtype == torch.int32 else offsets

    def offsets_or_none(self) -> Tensor | None:
        """The offsets that the constructor was given."""
        return self._offsets

    def device(self) -> torch.device:
        return self._values.device

    def to(self: _Self, device: Device, non_blocking: bool = False) -> _Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self: _Self) -> _Self:
        return self._map(lambda tensor: tensor.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in (self._values, self._weights, self._lengths, self._offsets):
            if tensor is not None:
                tensor.record_stream(stream)

    def _map(self: _Self, change: Callable[[Tensor], Tensor]) -> _Self:
        result = copy.copy(self)
        result._values = change(self._values)
        result._weights = None if self._weights is None else change(self._weights)
        result._lengths = None if self._lengths is None else change(self._lengths)
        result._offsets = None if self._offsets is None else change(self._offsets)
        return result

    def _checked(self) -> tuple[Tensor, Tensor]:
        """The lengths and int64 offsets, once it is certain that they cut the values exactly."""
        name, count = type(self).__name__, self._values.shape[0]
        lengths = self.lengths()
        if lengths.is_floating_point() or lengths.dtype == torch.bool:
            raise TypeError(f"{name}: lengths and offsets must be integers, not {lengths.dtype}")
        if lengths.dim() != 1:
            raise ValueError(f"{name}: lengths and offsets must have one dimension, not {lengths.dim()}")
        if self._weights is not None and self._weights.shape[0] != count:
            raise ValueError(f"{name}: there are {self._weights.shape[0]} weights for {count} values")
        offsets, given = offsets_of(lengths), self._offsets
        if given is not None and given.shape != offsets.shape:
            raise ValueError(f"{name}: there are {given.numel()} offsets for {lengths.numel()} bags")

        if torch.compiler.is_compiling():
            # Reading a tensor's value in Python would break the graph.
            valid = (lengths >= 0).all() & (offsets >= 0).all() & (offsets[-1] == count)
            if given is not None:
                valid = valid & (given == offsets).all()
            torch._assert_async(valid, "jagged tensor: the lengths or offsets do not fit the values")
        elif (lengths < 0).any():
            raise ValueError(f"{name}: a bag has length {int(lengths.min())}")
        elif given is not None and (given != offsets).any():
            raise ValueError(f"{name}: offsets must start at 0 and rise by the length of each bag")
        elif offsets[-1] != count or (offsets < 0).any():
            total = sum(lengths.tolist())
            raise ValueError(f"{name}: lengths add up to {total}, but there are {count} values")
        return lengths, offsets

    def _fields(self) -> str:
        """The given tensors, uncut, so that a malformed batch can be printed too."""
        names = ("values", "weights", "lengths", "offsets")
        tensors = (self._values, self._weights, self._lengths, self._offsets)
        return ", ".join(f"{name}={t}" for name, t in zip(names, tensors, strict=True) if t is not None)
