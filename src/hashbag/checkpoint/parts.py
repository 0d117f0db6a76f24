"""Writes and reads one safetensors part, straight from and into the caller's memory.

The manifest determines a part's header, so a reader compares the header and parses nothing.
"""

import errno
import io
import json
import math
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hashbag.checkpoint.errors import CheckpointError
from hashbag.checkpoint.records import Part, Piece

try:  # the same checksum, nearly four times as fast
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32  # type: ignore[assignment, unused-ignore]

Bytes = NDArray[np.uint8]

NAME = re.compile(r"([0-9a-f]{16})-(?:dense|[0-9]{1,9})-[0-9]{1,12}\.safetensors")
"""The save's prefix, the writer, and a number."""
MAX_BYTES = 1 << 28
"""What a reader accepts."""
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_SLICE = 1 << 19  # stays in the cache between its checksum and its copy


def size(piece: Piece) -> int:
    return math.prod(piece.shape) * DTYPES[piece.dtype].itemsize


def describe(tensors: dict[str, Tensor]) -> list[Piece]:
    return [Piece(name, CODES[tensor.dtype], list(tensor.shape)) for name, tensor in tensors.items()]


def write(path: Path, tensors: dict[str, Tensor], rows: int, shard: str | None) -> Part:
    """The tensors are contiguous, not empty, and in order of falling alignment."""
    header = _header(describe(tensors))
    crc = crc32(header)
    try:
        with path.open("xb") as file:
            file.write(header)
            for tensor in tensors.values():
                content = tensor.view(-1).view(torch.uint8).numpy().data
                for at in range(0, len(content), _SLICE):
                    crc = crc32(content[at : at + _SLICE], crc)
                    file.write(content[at : at + _SLICE])
            file.flush()
            os.fsync(file.fileno())
            return Part(path.name, file.tell(), crc, rows, shard)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def read(folder: Path, part: Part, pieces: Sequence[Piece], memory: Bytes) -> dict[str, Tensor]:
    """Returns views of `memory`, which has room for `part.bytes`."""
    path, header = folder / part.file, _header(pieces)
    content = memory[: part.bytes].data
    crc = at = 0
    try:
        with open_plain(path) as file:
            _check_size(path, part, size_of(file))
            while count := file.readinto(content[at : at + _SLICE]):
                crc = crc32(content[at : at + count], crc)
                at += count
    except FileNotFoundError:
        raise _missing(path) from None
    if (at, crc) != (part.bytes, part.crc32):
        raise CheckpointError(f"the part {path} is damaged, or of another save: its checksum does not match")
    if content[: len(header)] != header or len(header) + sum(map(size, pieces)) != part.bytes:
        raise CheckpointError(f"the part {path} does not hold the tensors that the manifest describes")
    tensors, at = {}, len(header)
    for piece in pieces:
        dtype = DTYPES[piece.dtype]
        if at % dtype.itemsize or not size(piece):
            raise CheckpointError(f"the part {path} has an empty or misaligned tensor")
        tensors[piece.name] = torch.from_numpy(memory[at : at + size(piece)]).view(dtype).view(piece.shape)
        at += size(piece)
    return tensors


def check_present(folder: Path, part: Part) -> None:
    """Raises unless the file is there with the right size."""
    path = folder / part.file
    try:
        status = path.lstat()
    except FileNotFoundError:
        raise _missing(path) from None
    if not stat.S_ISREG(status.st_mode):
        raise _not_plain(path)
    _check_size(path, part, status.st_size)


def open_plain(path: Path) -> io.FileIO:
    """Follows no symbolic link out of the folder, and waits on no pipe."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise _not_plain(path) from None
        raise
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise _not_plain(path)
    return io.FileIO(descriptor)


def size_of(file: io.FileIO) -> int:
    return os.fstat(file.fileno()).st_size


def _header(pieces: Sequence[Piece]) -> bytes:
    entries, at = {}, 0
    for piece in pieces:
        if piece.dtype not in DTYPES:
            raise CheckpointError(f"the manifest gives a tensor the unknown type {piece.dtype!r}")
        offsets = [at, at := at + size(piece)]
        entries[piece.name] = {"dtype": piece.dtype, "shape": piece.shape, "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


def _check_size(path: Path, part: Part, actual: int) -> None:
    if actual != part.bytes:
        fault = "is cut short" if actual < part.bytes else "is too long"
        raise CheckpointError(f"the part {path} {fault}: it has {actual} bytes and should have {part.bytes}")


def _missing(path: Path) -> CheckpointError:
    return CheckpointError(f"the part {path} is missing")


def _not_plain(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} must be a plain file, and not a symbolic link, folder or device")
