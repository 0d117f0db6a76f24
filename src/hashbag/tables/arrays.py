"""Checks tensors and puts them in the forms that the engine takes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from hashbag._engine import MAX_BATCH, Batch
from hashbag.jagged import KeyedJaggedTensor

__all__ = ["capsules", "floats", "from_dlpack", "gradient", "integers", "parts_of"]

INT64 = (torch.int64,)
INT32_OR_64 = (torch.int32, torch.int64)


class Parts(NamedTuple):
    """A batch's tensors as they were given."""

    ids: Tensor
    bounds: Tensor
    """Lengths, or else offsets."""
    weights: Tensor | None
    is_offsets: bool
    samples: int | None


def integers(tensor: Tensor, what: str, accepted: tuple[torch.dtype, ...] = INT64) -> Any:
    """A contiguous vector of one of the `accepted` types, as a capsule. uint64 keeps its bits."""
    plain = _is_plain(tensor, 1) and tensor.dtype in accepted
    return to_dlpack(tensor if plain else as_integers(tensor, what, accepted))


def floats(tensor: Tensor, what: str, ndim: int) -> Any:
    """A contiguous fp32 array, as a capsule."""
    plain = _is_plain(tensor, ndim) and tensor.dtype == torch.float32
    return to_dlpack(tensor.resolve_neg() if plain else as_floats(tensor, what, ndim))


def as_integers(
    tensor: Tensor, what: str, accepted: tuple[torch.dtype, ...], device: torch.device | None = None
) -> Tensor:
    """The tensor stays where it is: on the CPU, or on `device`."""
    _check(tensor, what, 1, device)
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise TypeError(f"{what} must be integers, but are {tensor.dtype}")
    return (tensor if tensor.dtype in accepted else tensor.to(torch.int64)).contiguous()


def as_floats(tensor: Tensor, what: str, ndim: int, device: torch.device | None = None) -> Tensor:
    _check(tensor, what, ndim, device)
    if tensor.is_complex():
        raise TypeError(f"{what} must be real numbers, but are {tensor.dtype}")
    return tensor.detach().to(torch.float32).contiguous().resolve_neg()


def host_batch(parts: Parts) -> Batch:
    ids, bounds, weights, is_offsets, samples = parts
    return Batch(
        integers(ids, "ids"),
        integers(bounds, "offsets" if is_offsets else "lengths", INT32_OR_64),
        is_offsets,
        None if weights is None else floats(weights, "weights", 1),
        samples,
    )


def gradient(tensor: Tensor | None) -> Tensor | None:
    """A gradient with adjacent columns. A slice of a wider one, as `torch.cat` hands back, is not copied."""
    if tensor is None:
        return None
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    elif tensor._is_zerotensor():  # it has no memory
        tensor = torch.zeros(tensor.shape, dtype=torch.float32, device=tensor.device)
    return tensor if tensor.stride(1) == 1 and not tensor.is_neg() else tensor.resolve_neg().contiguous()


def capsules(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Each capsule serves one call."""
    return [None if tensor is None else to_dlpack(tensor) for tensor in tensors]


def _is_plain(tensor: Tensor, ndim: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_cpu and tensor.ndim == ndim and tensor.is_contiguous()


def _check(tensor: Tensor, what: str, ndim: int, device: torch.device | None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{what} must be a tensor, but got {type(tensor).__name__}")
    if not tensor.is_cpu and tensor.device != device:
        raise ValueError(f"{what} are on {tensor.device}, but the tables are on {device or 'the CPU'}")
    if tensor.ndim != ndim:
        raise ValueError(f"{what} must be a {ndim}-D tensor, but have shape {tuple(tensor.shape)}")
    if ndim == 1 and len(tensor) > MAX_BATCH:  # before a conversion spends gigabytes on it
        raise ValueError(f"one call takes at most {MAX_BATCH} {what}, but there are {len(tensor)}")


def parts_of(features: Any, weighted: bool) -> Parts:
    if type(features) is KeyedJaggedTensor:
        lengths, samples = features.lengths_or_none(), features.stride_or_none()
    else:
        if not hasattr(features, "lengths") and not hasattr(features, "offsets"):
            raise TypeError(f"a lookup takes a KeyedJaggedTensor, but got {type(features).__name__}")
        if _ask(features, "variable_stride_per_key") or _ask(features, "inverse_indices_or_none"):
            raise ValueError(
                "hashbag takes no variable-stride input: every feature needs a bag for each sample"
            )
        lengths, samples = _ask(features, "lengths_or_none", "lengths"), None
    weights = _ask(features, "weights_or_none", "weights") if weighted else None
    if weighted and weights is None:
        raise ValueError(
            f"the collection has is_weighted=True, but features {features.keys()} have no weights"
        )
    if lengths is None:
        return Parts(features.values(), features.offsets(), weights, True, samples)
    return Parts(features.values(), lengths, weights, False, samples)


def ids_per_key(features: Any) -> list[int]:
    """How many ids each key has. It waits for an accelerator only if the batch does not say."""
    keys = len(features.keys())
    if keys == 1:
        return [len(features.values())]
    counts: list[int] | None = None if features.values().is_cpu else _ask(features, "length_per_key_or_none")
    if counts is not None:
        return counts
    lengths = features.lengths() if hasattr(features, "lengths") else features.offsets().diff()
    if len(lengths) % keys:
        raise ValueError(f"{len(lengths)} bags cannot be divided among {keys} keys")
    return list(lengths.reshape(keys, len(lengths) // keys).sum(1).cpu().tolist())


def _ask(features: Any, *accessors: str) -> Any:
    """Calls the first of these accessors that exists."""
    for name in accessors:
        if hasattr(features, name):
            return getattr(features, name)()
    return None
