"""The user's own batches: tensors and jagged tensors in tuples, lists, mappings and plain objects."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hashbag._engine import recycled_bytes
from hashbag.jagged import JaggedTensor, KeyedJaggedTensor
from hashbag.tables.arrays import from_dlpack

_PLAIN = (str, bytes, int, float, type(None))
_LARGE_BYTES = 1 << 17


def is_jagged(item: Any) -> bool:
    return (
        hasattr(item, "values")
        and (hasattr(item, "lengths") or hasattr(item, "offsets"))
        and callable(item.values)
    )


def is_keyed(item: Any) -> bool:
    return is_jagged(item) and hasattr(item, "keys")


def map_leaves(change: Callable[[Any], Any], item: Any) -> Any:
    """A batch of the same shape and types, with `change` applied to all that is no container."""
    if isinstance(item, _PLAIN):
        return item
    if isinstance(item, Tensor) or _holds_tensors(item):
        return change(item)
    if isinstance(item, tuple | list):
        parts = [map_leaves(change, part) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if isinstance(item, Mapping):
        return _map_values(change, item)
    if not isinstance(item, type) and (
        dataclasses.is_dataclass(item) or any(map(_has_samples, getattr(item, "__dict__", {}).values()))
    ):
        return _map_attributes(change, item)
    return change(item)


def _map_values(change: Callable[[Any], Any], item: Any) -> Any:
    copies = isinstance(item, dict) or (hasattr(item, "__copy__") and hasattr(item, "__setitem__"))
    if not copies and hasattr(item, "__dict__"):
        return _map_attributes(change, item)  # a shallow copy would share the dict inside it
    mapped = copy.copy(item) if copies else {}
    if getattr(item, "__dict__", None) is item:
        mapped.__dict__ = mapped
    for key, value in item.items():
        mapped[key] = map_leaves(change, value)
    return mapped


def _map_attributes(change: Callable[[Any], Any], item: Any) -> Any:
    """No constructor runs, so nothing is checked or derived again."""
    mapped = copy.copy(item)
    fields = [field.name for field in dataclasses.fields(item)] if dataclasses.is_dataclass(item) else []
    for name in {*fields, *getattr(item, "__dict__", ())}:
        if hasattr(item, name):
            object.__setattr__(mapped, name, map_leaves(change, getattr(item, name)))
    return mapped


def keyed_leaves(batch: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda leaf: found.append(leaf) if is_keyed(leaf) else None, batch)
    return found


def _holds_tensors(leaf: Any) -> bool:
    return is_jagged(leaf) or hasattr(leaf, "key_dim")


def _has_samples(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or _holds_tensors(leaf) or hasattr(leaf, "__array_interface__")


def can_be_emptied(batch: Any) -> bool:
    found: list[bool] = []
    map_leaves(lambda leaf: found.append(_has_samples(leaf)), batch)
    return any(found)


def may_refill(batches: object) -> bool:
    """Whether taking a batch might overwrite an earlier one."""
    if isinstance(batches, torch.utils.data.DataLoader):
        return batches.num_workers == 0 and not (batches.pin_memory and torch.accelerator.is_available())
    return not isinstance(batches, list | tuple)


def _is_plain(tensor: Tensor) -> bool:
    special = (
        tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    )
    return type(tensor) is Tensor and tensor.is_cpu and not special and tensor.is_contiguous()


def cloned(leaf: Any) -> Any:
    """Shares no memory with a leaf that its loader may refill."""
    if isinstance(leaf, Tensor):
        if not _is_plain(leaf) or leaf.nbytes < _LARGE_BYTES:
            return leaf.clone()
        # Fresh pages would take several times as long as the copy, and the loader waits for it.
        return from_dlpack(recycled_bytes(leaf.nbytes)).view(leaf.dtype).view(leaf.shape).copy_(leaf)
    if _holds_tensors(leaf):
        return _map_attributes(cloned, leaf)
    return leaf.copy() if hasattr(leaf, "__array_interface__") and hasattr(leaf, "copy") else leaf


def moved(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, Tensor) or (_holds_tensors(leaf) and hasattr(leaf, "to")):
        return leaf.to(device, non_blocking=device.type != "cpu")
    return leaf


def emptied(leaf: Any) -> Any:
    """A leaf of no samples. A tensor's samples are its first dimension."""
    if isinstance(leaf, Tensor):
        return leaf.detach()[:0].clone() if leaf.ndim else leaf
    if not _holds_tensors(leaf):
        return leaf[:0].copy() if hasattr(leaf, "__array_interface__") and leaf.ndim else leaf
    if not is_jagged(leaf):
        values = leaf.values()
        return type(leaf)(
            leaf.keys(),
            leaf.length_per_key(),
            values.narrow(1 - leaf.key_dim(), 0, 0).clone(),
            leaf.key_dim(),
        )
    weights = getattr(leaf, "weights_or_none", getattr(leaf, "weights", lambda: None))()
    bounds = leaf.lengths() if hasattr(leaf, "lengths") else leaf.offsets()
    fields = {"values": emptied(leaf.values()), "weights": emptied(weights), "lengths": emptied(bounds)}
    # TorchRec's classes and ours have one constructor; any other becomes ours.
    if is_keyed(leaf):
        keyed = type(leaf) if hasattr(leaf, "from_lengths_sync") else KeyedJaggedTensor
        return keyed(keys=list(leaf.keys()), **fields)
    return (type(leaf) if hasattr(leaf, "from_dense") else JaggedTensor)(**fields)
