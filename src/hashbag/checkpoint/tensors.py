"""Keeps the tensors of the dense state, of any type, size and device, in parts of bounded size."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hashbag.checkpoint import parts, streams
from hashbag.checkpoint.records import DensePart, Part, Piece

_MAX_PIECES = 4096  # in a part, which bounds its header
_DTYPES = {str(t).removeprefix("torch."): t for t in vars(torch).values() if isinstance(t, torch.dtype)}


class Packer:
    """Collects tensors without copying them. Tied ones are kept once."""

    def __init__(self) -> None:
        self._nodes: dict[object, dict[str, Any]] = {}
        self._tensors: list[tuple[Tensor, list[str]]] = []
        self._names: set[str] = set()

    def add(self, tensor: Tensor, where: str) -> dict[str, Any]:
        """Returns the tensor's description for the manifest."""
        if fault := _fault(tensor):
            raise TypeError(f"{where} is {fault}, which a checkpoint cannot hold")
        tensor = tensor.detach()
        if tensor.is_sparse:
            return {
                "shape": list(tensor.shape),
                "indices": self.add(tensor._indices(), f"{where}.indices"),
                "values": self.add(tensor._values(), f"{where}.values"),
            }
        view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        key = (tensor.device, tensor.data_ptr(), *view)
        if key not in self._nodes:
            name = where.encode(errors="replace").decode()[:200]
            name += f"~{len(self._nodes)}" if name in self._names else ""
            self._names.add(name)
            count = -(-tensor.nbytes // streams.PART_BYTES)
            names = [name] if count == 1 else [f"{name}#{number}" for number in range(count)]
            dtype = str(tensor.dtype).removeprefix("torch.")
            self._nodes[key] = {"dtype": dtype, "shape": list(tensor.shape), "pieces": names}
            self._tensors.append((tensor, names))
            if tensor.device.type != "cpu":  # another thread, on another stream, may read it
                torch.get_device_module(tensor.device).synchronize(tensor.device)
        return self._nodes[key]

    def write(self, folder: Path, prefix: str) -> list[DensePart]:
        written: list[Part] = []
        contents: list[list[Piece]] = []
        batch: dict[str, Tensor] = {}
        size = 0

        def flush() -> None:
            ordered = dict(sorted(batch.items(), key=lambda item: -item[1].itemsize))
            contents.append(parts.describe(ordered))
            writer.part(ordered, len(ordered), written)
            batch.clear()

        with streams.Writer(folder, prefix, "dense") as writer:
            for tensor, names in self._tensors:
                for name, piece in zip(names, _cut(tensor), strict=True):
                    if batch and (size + piece.nbytes > streams.PART_BYTES or len(batch) == _MAX_PIECES):
                        flush()
                        size = 0
                    batch[name] = piece.cpu()
                    size += piece.nbytes
            if batch:
                flush()
        return [DensePart(*both) for both in zip(written, contents, strict=True)]


class Unpacker:
    """Makes CPU tensors from their descriptions. It allocates no more than the parts hold."""

    def __init__(self, folder: Path, dense_parts: list[DensePart]) -> None:
        self._folder = folder
        self._homes = {piece.name: dense for dense in dense_parts for piece in dense.pieces}
        self._unread = {dense.part.file: dense for dense in dense_parts}
        self._pieces: dict[str, Tensor] = {}
        self._made: dict[str, Tensor] = {}

    def get(self, node: Any) -> Tensor:
        if "indices" in node:
            indices, values = self.get(node["indices"]), self.get(node["values"])
            return torch.sparse_coo_tensor(
                indices, values, node["shape"], device="cpu", check_invariants=True
            )
        if (key := repr(node)) not in self._made:
            self._made[key] = self._make(_DTYPES[node["dtype"]], node["shape"], node["pieces"])
        return self._made[key]

    def check_unread(self) -> None:
        """Checks the parts that no tensor has been taken from."""
        for _ in streams.read(self._folder, ((dense.part, dense.pieces) for dense in self._unread.values())):
            pass

    def _make(self, dtype: torch.dtype, shape: list[int], names: list[str]) -> Tensor:
        pieces = [self._take(name).view(-1).view(torch.uint8) for name in names]
        if sum(map(len, pieces)) != math.prod(torch.Size(shape)) * dtype.itemsize or "torch.q" in str(dtype):
            raise ValueError(f"{names} are no tensor of {dtype} with shape {shape}")
        if not pieces:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.cat(pieces).view(dtype).view(shape)

    def _take(self, name: str) -> Tensor:
        """Each piece serves once."""
        home = self._homes.pop(name)
        if name not in self._pieces:
            del self._unread[home.part.file]
            memory = np.empty(home.part.bytes, np.uint8)
            self._pieces |= parts.read(self._folder, home.part, home.pieces, memory)
        return self._pieces.pop(name)


def _fault(tensor: Tensor) -> str | None:
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return f"a {type(tensor).__name__}"
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return f"a {'meta' if tensor.is_meta else 'quantized' if tensor.is_quantized else 'nested'} tensor"
    return None if tensor.layout in (torch.strided, torch.sparse_coo) else f"a {tensor.layout} tensor"


def _cut(tensor: Tensor) -> list[Tensor]:
    """Types that not every safetensors reader knows go as bytes."""
    if not tensor.numel():
        return []
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    # A contiguous tensor's dimensions of size one may have any stride.
    flat = tensor.as_strided([tensor.numel()], [1])
    if tensor.dtype in parts.CODES and tensor.nbytes <= streams.PART_BYTES:
        return [flat.view(tensor.shape)]
    flat = flat if tensor.dtype in parts.CODES else flat.view(torch.uint8)
    return list(flat.split(streams.PART_BYTES // flat.itemsize))
