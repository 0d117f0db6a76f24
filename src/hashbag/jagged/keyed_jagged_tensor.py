"""A batch of sparse features: the input of a lookup."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hashbag.jagged.bags import Bags, Device
from hashbag.jagged.jagged_tensor import JaggedTensor


class KeyedJaggedTensor(Bags):
    """The bags of several features, feature-major: every sample's bag of the first key, then of the second.

    `stride` is the number of samples, which is the same for every key. The constructor only stores its
    arguments; a lookup, and methods that cut the values, check them. The arguments from `length_per_key`
    to `jt_dict` are TorchRec's caches. They are accepted and ignored, since a cache goes stale when a
    buffer is refilled. Only on an accelerator, where counting would wait, is `length_per_key` kept, until
    the lengths are next edited.
    """

    _counted: tuple[list[int], Tensor, int] | None = None

    def __init__(
        self,
        keys: list[str],
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: object = None,
        stride_per_key: list[int] | None = None,
        length_per_key: list[int] | None = None,
        lengths_offset_per_key: list[int] | None = None,
        offset_per_key: list[int] | None = None,
        index_per_key: dict[str, int] | None = None,
        jt_dict: dict[str, JaggedTensor] | None = None,
        inverse_indices: object = None,
    ) -> None:
        if (
            stride_per_key_per_rank is not None
            or inverse_indices is not None
            or (stride_per_key is not None and len(set(stride_per_key)) > 1)
        ):
            raise ValueError(
                "KeyedJaggedTensor: variable strides are not supported; give every key one bag a sample"
            )
        self._keys = keys
        self._values = values
        self._weights = weights
        self._lengths = lengths
        self._offsets = offsets
        self._stride = stride
        if length_per_key is not None:
            self._note_counts(length_per_key)

    @staticmethod
    def from_lengths_sync(
        keys: list[str],
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: object = None,
        inverse_indices: object = None,
    ) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(
            keys, values, weights, lengths, None, stride, stride_per_key_per_rank,
            inverse_indices=inverse_indices,
        )  # fmt: skip

    @staticmethod
    def from_offsets_sync(
        keys: list[str],
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: object = None,
        inverse_indices: object = None,
    ) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(
            keys, values, weights, None, offsets, stride, stride_per_key_per_rank,
            inverse_indices=inverse_indices,
        )  # fmt: skip

    @staticmethod
    def from_jt_dict(jt_dict: Mapping[str, JaggedTensor]) -> KeyedJaggedTensor:
        """One key for each jagged tensor. They must all have the same number of bags."""
        if not jt_dict:
            return KeyedJaggedTensor.empty()
        stride = next(iter(jt_dict.values())).lengths().numel()
        for key, feature in jt_dict.items():
            if (bags := feature.lengths().numel()) != stride:
                raise ValueError(
                    f'from_jt_dict: feature "{key}" has {bags} bags, but the first has {stride}; '
                    "variable strides are not supported"
                )
        return _join(list(jt_dict), list(jt_dict.values()), stride)

    @staticmethod
    def concat(kjt_list: Sequence[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        """The keys of several batches of the same samples, side by side."""
        strides = {batch.stride() for batch in kjt_list if batch.keys()}
        if not kjt_list or len(strides) > 1:
            raise ValueError(f"concat: needs batches of one stride, but the strides are {sorted(strides)}")
        if not strides:
            return kjt_list[0]
        batches = [batch for batch in kjt_list if batch.keys()]
        return _join([key for batch in batches for key in batch.keys()], batches, strides.pop())  # noqa: SIM118

    @staticmethod
    def empty(
        is_weighted: bool = False,
        device: Device | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> KeyedJaggedTensor:
        """No keys and no samples."""
        bags = JaggedTensor.empty(is_weighted, device, values_dtype, weights_dtype, lengths_dtype)
        return KeyedJaggedTensor([], bags.values(), bags.weights_or_none(), bags.lengths(), stride=0)

    def keys(self) -> list[str]:
        return self._keys

    def stride(self) -> int:
        """The number of samples."""
        bags, keys = self.lengths().numel(), len(self._keys)
        stride = bags // max(keys, 1) if self._stride is None else self._stride
        if stride * keys != bags:
            raise ValueError(f"KeyedJaggedTensor: {bags} bags do not make {keys} keys of {stride} bags each")
        return stride

    def stride_or_none(self) -> int | None:
        """The stride that the constructor was given."""
        return self._stride

    def variable_stride_per_key(self) -> bool:
        return False

    def inverse_indices_or_none(self) -> None:
        """Always None. TorchRec's collections ask for it."""

    def length_per_key(self) -> list[int]:
        """The number of values of each key."""
        return [end - start for start, end in pairwise(self.offset_per_key())]

    def length_per_key_or_none(self) -> list[int] | None:
        """Of a batch on an accelerator, if the host knows them: from the constructor, or from `to`."""
        if self._counted is None:
            return None
        counts, bounds, version = self._counted
        return counts if bounds is self._bounds() and bounds._version == version else None

    def offset_per_key(self) -> list[int]:
        """Where each key's values start, then where the last one's end."""
        stride = self.stride()
        _, offsets = self._checked()
        return offsets[::stride].tolist() if stride else [0] * (len(self._keys) + 1)

    def sync(self) -> KeyedJaggedTensor:
        """Returns the batch itself: there is no cache to fill."""
        return self

    def split(self, segments: Sequence[int]) -> list[KeyedJaggedTensor]:
        """Views of consecutive runs of keys, with `segments[i]` keys in run i."""
        if min(segments, default=0) < 0 or sum(segments) > len(self._keys):
            raise ValueError(f"split: cannot cut {len(self._keys)} keys into runs of {list(segments)}")
        runs, stride = list(pairwise([0, *accumulate(segments)])), self.stride()
        return [
            KeyedJaggedTensor(self._keys[first:last], run._values, run._weights, run._lengths, stride=stride)
            for (first, last), run in zip(runs, self._views(runs), strict=True)
        ]

    def permute(self, indices: Sequence[int], indices_tensor: Tensor | None = None) -> KeyedJaggedTensor:
        """The keys at `indices`, which may repeat or leave out some. `indices_tensor` is not needed."""
        if not all(0 <= index < len(self._keys) for index in indices):
            raise ValueError(
                f"permute: there are {len(self._keys)} keys, but the indices are {list(indices)}"
            )
        parts = self._views([(index, index + 1) for index in indices] or [(0, 0)])
        return _join([self._keys[index] for index in indices], parts, self.stride())

    def __getitem__(self, key: str) -> JaggedTensor:
        index = {name: index for index, name in enumerate(self._keys)}[key]
        return self._views([(index, index + 1)])[0]

    def to_dict(self, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        """A view of each key. Their offsets are computed on request, whatever `compute_offsets` says."""
        views = self._views([(index, index + 1) for index in range(len(self._keys))])
        return dict(zip(self._keys, views, strict=True))

    def to(
        self, device: Device, non_blocking: bool = False, dtype: torch.dtype | None = None
    ) -> KeyedJaggedTensor:
        """The batch on another device. `dtype` applies to the weights."""
        moved = super().to(device, non_blocking)
        if moved._bounds() is not self._bounds():
            moved._counted = None
        bounds, keys = self._bounds(), len(self._keys)
        if bounds is not None and bounds.is_cpu and not moved._values.is_cpu and not is_compiling():
            lengths = self.lengths()
            if keys and lengths.ndim == 1 and len(lengths) % keys == 0:
                moved._note_counts(lengths.reshape(keys, len(lengths) // keys).sum(1).tolist())
        if dtype is not None and moved._weights is not None:
            moved._weights = moved._weights.to(dtype)
        return moved

    def __repr__(self) -> str:
        return f"KeyedJaggedTensor(keys={self._keys}, {self._fields()})"

    def _bounds(self) -> Tensor | None:
        return self._offsets if self._lengths is None else self._lengths

    def _note_counts(self, counts: list[int]) -> None:
        bounds = self._bounds()
        if (
            isinstance(bounds, Tensor)
            and not bounds.is_cpu
            and not is_compiling()
            and not bounds.is_inference()
        ):
            self._counted = (list(counts), bounds, bounds._version)

    def _views(self, runs: Sequence[tuple[int, int]]) -> list[JaggedTensor]:
        """The bags of each half-open range of keys."""
        starts, stride, lengths = self.offset_per_key(), self.stride(), self.lengths()
        return [
            JaggedTensor(
                self._values[starts[first] : starts[last]],
                None if self._weights is None else self._weights[starts[first] : starts[last]],
                lengths[first * stride : last * stride],
            )
            for first, last in runs
        ]


def _join(keys: list[str], parts: Sequence[Bags], stride: int) -> KeyedJaggedTensor:
    """Lays parts end to end. Each is checked, or one's surplus of values could hide another's lack."""
    weights = [given for part in parts if (given := part.weights_or_none()) is not None]
    if 0 < len(weights) < len(parts):
        raise ValueError("KeyedJaggedTensor: cannot join features that have weights with some that have none")
    # The parts may be TorchRec's, which have the public accessors only.
    lengths = [
        JaggedTensor(p.values(), p.weights_or_none(), p.lengths_or_none(), p.offsets_or_none())._checked()[0]
        for p in parts
    ]
    # An empty tensor is float by default, and would turn 64-bit ids into floats.
    values = [part.values() for part in parts if part.values().shape[0]] or [parts[0].values()]
    return KeyedJaggedTensor(
        keys, torch.cat(values), torch.cat(weights) if weights else None, torch.cat(lengths), stride=stride
    )
