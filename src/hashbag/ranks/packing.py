"""Plain data with tensors in it, as one run of bytes: a JSON outline, then the tensors."""

import json
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 8
_TYPES = {str(dtype): dtype for dtype in (torch.int64, torch.float32, torch.uint8)}


def pack(data: Any) -> list[Tensor]:
    """Byte tensors to be joined. Their total length keeps what follows aligned."""
    tensors: list[Tensor] = []

    def outline(tensor: Tensor) -> dict[str, Any]:
        tensors.append(tensor.reshape(-1).view(torch.uint8) if tensor.numel() else _bytes(b""))
        return {"tensor": str(tensor.dtype), "shape": list(tensor.shape)}

    text = json.dumps(data, default=outline).encode()
    pieces = []
    for piece in (_bytes(len(text).to_bytes(_ALIGNMENT, "little") + text), *tensors):
        pieces += [piece, _bytes(bytes(-len(piece) % _ALIGNMENT))]
    return pieces


def unpack(message: Tensor) -> Any:
    """Its tensors are views of `message`."""
    at = 0

    def take(count: int) -> Tensor:
        nonlocal at
        piece, at = message[at : at + count], at + count + -count % _ALIGNMENT
        return piece

    def fill(entry: dict[str, Any]) -> Any:
        if "tensor" not in entry:
            return entry
        dtype, shape = _TYPES[entry["tensor"]], torch.Size(entry["shape"])
        return take(shape.numel() * dtype.itemsize).view(dtype).view(shape)

    length = int.from_bytes(take(_ALIGNMENT).numpy().tobytes(), "little")
    return json.loads(take(length).numpy().tobytes(), object_hook=fill)


def _bytes(content: bytes) -> Tensor:
    if not content:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
