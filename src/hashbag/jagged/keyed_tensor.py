"""Named blocks of one dense tensor: the output of a pooled lookup."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hashbag.jagged.bags import Device


class KeyedTensor:
    """A tensor cut along `key_dim` into one block for each key, `length_per_key[i]` wide.

    `offset_per_key` and `index_per_key` are TorchRec's caches, accepted and ignored.
    """

    def __init__(
        self,
        keys: list[str],
        length_per_key: list[int],
        values: Tensor,
        key_dim: int = 1,
        offset_per_key: list[int] | None = None,
        index_per_key: dict[str, int] | None = None,
    ) -> None:
        self._keys = keys
        self._length_per_key = length_per_key
        self._values = values
        self._key_dim = key_dim

    @staticmethod
    def from_tensor_list(
        keys: list[str], tensors: Sequence[Tensor], key_dim: int = 1, cat_dim: int = 1
    ) -> KeyedTensor:
        """Joins one tensor for each key along `cat_dim`."""
        if len(keys) != len(tensors):
            raise ValueError(f"from_tensor_list: there are {len(keys)} keys, but {len(tensors)} tensors")
        widths = [tensor.shape[key_dim] for tensor in tensors]
        return KeyedTensor(keys, widths, torch.cat(list(tensors), cat_dim), key_dim)

    @staticmethod
    def regroup(keyed_tensors: Sequence[KeyedTensor], groups: Sequence[Sequence[str]]) -> list[Tensor]:
        """One tensor for each group of keys, whichever of `keyed_tensors` each key is in."""
        blocks = {key: block for keyed in keyed_tensors for key, block in keyed.to_dict().items()}
        return [torch.cat([blocks[key] for key in group], keyed_tensors[0].key_dim()) for group in groups]

    @staticmethod
    def regroup_as_dict(
        keyed_tensors: Sequence[KeyedTensor], groups: Sequence[Sequence[str]], keys: Sequence[str]
    ) -> dict[str, Tensor]:
        """As `regroup`, with `keys` as the groups' names."""
        if len(keys) != len(groups):
            raise ValueError(f"regroup_as_dict: there are {len(keys)} keys, but {len(groups)} groups")
        return dict(zip(keys, KeyedTensor.regroup(keyed_tensors, groups), strict=True))

    def keys(self) -> list[str]:
        return self._keys

    def values(self) -> Tensor:
        return self._values

    def key_dim(self) -> int:
        return self._key_dim

    def device(self) -> torch.device:
        return self._values.device

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        """Where each key's block starts, then where the last one ends."""
        offsets = [0]
        for width in self._length_per_key:
            offsets.append(offsets[-1] + width)
        return offsets

    def __getitem__(self, key: str) -> Tensor:
        index = {name: index for index, name in enumerate(self._keys)}[key]
        widths = self._checked_widths()
        return self._values.narrow(self._key_dim, sum(widths[:index]), widths[index])

    def to_dict(self) -> dict[str, Tensor]:
        """A view of each block. Their backward is one join, where `[key]` fills a whole tensor for each."""
        blocks = self._values.split_with_sizes(self._checked_widths(), self._key_dim)
        return dict(zip(self._keys, blocks, strict=True))

    def to(self, device: Device, non_blocking: bool = False) -> KeyedTensor:
        values = self._values.to(device, non_blocking=non_blocking)
        return KeyedTensor(self._keys, self._length_per_key, values, self._key_dim)

    def pin_memory(self) -> KeyedTensor:
        return KeyedTensor(self._keys, self._length_per_key, self._values.pin_memory(), self._key_dim)

    def record_stream(self, stream: torch.Stream) -> None:
        self._values.record_stream(stream)

    def __repr__(self) -> str:
        return f"KeyedTensor(keys={self._keys}, length_per_key={self._length_per_key}, values={self._values})"

    def _checked_widths(self) -> list[int]:
        widths, total = self._length_per_key, self._values.shape[self._key_dim]
        if len(widths) != len(self._keys) or sum(widths) != total or (widths and min(widths) < 0):
            raise ValueError(
                f"KeyedTensor: length_per_key is {widths}, which does not cut {total} entries "
                f"into {len(self._keys)} keys"
            )
        return widths
