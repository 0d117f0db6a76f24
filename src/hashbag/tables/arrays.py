"""Checks tensors and puts them in the forms that the engine takes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from hashbag._engine import MAX_BATCH
from hashbag.jagged import KeyedJaggedTensor

__all__ = ["capsules", "floats", "from_dlpack", "gradient", "integers", "parts_of"]

INT64 = (torch.int64,)
INT32_OR_64 = (torch.int32, torch.int64)


def integers(tensor: Tensor, what: str, accepted: tuple[torch.dtype, ...] = INT64) -> Any:
    """A contiguous vector of one of the `accepted` types, as a capsule. uint64 keeps its bits."""
    if not (_is_plain(tensor, 1) and tensor.dtype in accepted):
        _check(tensor, what, 1)
        if tensor.numel() and (
            tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
        ):
            raise TypeError(f"{what} must be integers, but are {tensor.dtype}")
        tensor = tensor.to(torch.int64).contiguous()
    return to_dlpack(tensor)


def floats(tensor: Tensor, what: str, ndim: int) -> Any:
    """A contiguous fp32 array, as a capsule."""
    if not (_is_plain(tensor, ndim) and tensor.dtype == torch.float32):
        _check(tensor, what, ndim)
        if tensor.is_complex():
            raise TypeError(f"{what} must be real numbers, but are {tensor.dtype}")
        tensor = tensor.detach().to(torch.float32).contiguous()
    return to_dlpack(tensor.resolve_neg())


def gradient(tensor: Tensor | None) -> Tensor | None:
    """A gradient with adjacent columns. A slice of a wider one, as `torch.cat` hands back, is not copied."""
    if tensor is None:
        return None
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    elif tensor._is_zerotensor():  # it has no memory
        tensor = torch.zeros(tensor.shape, dtype=torch.float32, device="cpu")
    return tensor if tensor.stride(1) == 1 and not tensor.is_neg() else tensor.resolve_neg().contiguous()


def capsules(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Each capsule serves one call."""
    return [None if tensor is None else to_dlpack(tensor) for tensor in tensors]


def _is_plain(tensor: Tensor, ndim: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_cpu and tensor.ndim == ndim and tensor.is_contiguous()


def _check(tensor: Tensor, what: str, ndim: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{what} must be a tensor, but got {type(tensor).__name__}")
    if not tensor.is_cpu:
        raise ValueError(f"{what} are on {tensor.device}, but the tables are on the CPU")
    if tensor.ndim != ndim:
        raise ValueError(f"{what} must be a {ndim}-D tensor, but have shape {tuple(tensor.shape)}")
    if ndim == 1 and len(tensor) > MAX_BATCH:  # before a conversion spends gigabytes on it
        raise ValueError(f"one call takes at most {MAX_BATCH} {what}, but there are {len(tensor)}")


def parts_of(features: Any, weighted: bool) -> tuple[Tensor, bool, Tensor | None, int | None]:
    """A batch's lengths or else offsets, whether they are offsets, its weights, and its stated stride."""
    if type(features) is KeyedJaggedTensor:
        lengths, samples = features.lengths_or_none(), features.stride_or_none()
    else:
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
        return features.offsets(), True, weights, samples
    return lengths, False, weights, samples


def _ask(features: Any, *accessors: str) -> Any:
    """Calls the first of these accessors that exists."""
    for name in accessors:
        if hasattr(features, name):
            return getattr(features, name)()
    return None
