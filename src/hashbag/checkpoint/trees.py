"""Plain data and tensors as JSON, with their types kept. Every JSON object is one tagged value."""

import collections
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hashbag.checkpoint.errors import CheckpointError
from hashbag.checkpoint.tensors import Packer, Unpacker

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()} | {collections.defaultdict: "dict"}
_NUMPY_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_NUMPY = {name: np.dtype(name).type for name in _NUMPY_TYPES.split()}
_MAX_DEPTH = 64


def encode(value: Any, where: str, packer: Packer, depth: int = 0) -> Any:
    """Raises for a value that cannot be kept, naming its place below `where`."""
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) <= 2**53 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
    if kind is bytes:
        return {"bytes": value.hex()}
    if depth >= _MAX_DEPTH:
        raise ValueError(f"{where} contains itself, or is nested more than {_MAX_DEPTH} deep")

    def inner(item: Any, key: object) -> Any:
        return encode(item, f"{where}[{key!r}]", packer, depth + 1)

    if isinstance(value, np.generic) and value.dtype.name in _NUMPY:
        return {"numpy": [value.dtype.name, inner(value.item(), 0)]}
    if isinstance(value, Tensor):
        return {"tensor": packer.add(value, where)}
    if kind is list:
        return [inner(item, at) for at, item in enumerate(value)]
    tag = _TAGS.get(kind)
    if tag in _SEQUENCES:
        return {tag: [inner(item, at) for at, item in enumerate(value)]}
    if tag in _MAPPINGS:
        return {tag: [[inner(key, key), inner(item, key)] for key, item in value.items()]}
    raise TypeError(
        f"{where} is of type {kind.__module__}.{kind.__qualname__}, which a checkpoint cannot hold. It holds "
        "tensors, numbers, strings, bytes and None, in lists, tuples, sets and dicts"
    )


def decode(tree: Any, where: str, unpacker: Unpacker) -> Any:
    try:
        return _decode(tree, unpacker.get)
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError, struct.error) as error:
        raise CheckpointError(f"the manifest's {where} is unsound: {error!r}") from error


def _decode(tree: Any, tensor: Callable[[Any], Tensor]) -> Any:
    if type(tree) is list:
        return [_decode(item, tensor) for item in tree]
    if type(tree) is not dict:
        return tree
    ((tag, content),) = tree.items()
    match tag:
        case "int":
            return int(content, 16)
        case "float":
            return struct.unpack(">d", bytes.fromhex(content))[0]
        case "bytes":
            return bytes.fromhex(content)
        case "numpy":
            return _NUMPY[content[0]](_decode(content[1], tensor))
        case "tensor":
            return tensor(content)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_decode(content, tensor))
    return _MAPPINGS[tag](dict(_decode(content, tensor)))
