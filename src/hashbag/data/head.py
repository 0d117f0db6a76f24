"""Opens a delimited text file and finds, in its first lines, the separator and where the table starts."""

import csv
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from hashbag.data.samples import DataError

SEPARATORS = "\t,;|"
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_HEAD_CHARACTERS = 1 << 16
_MOST_TITLE_CELLS = 4
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?")


@dataclass(frozen=True)
class Head:
    """The first rows of a file's table, with cells trimmed and blank rows left out."""

    path: Path
    separator: str
    rows: list[list[str]]
    first_line: int
    """The line, counted from 1, that holds `rows[0]`."""


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
    """Gives the stored file and its decompressed content. A failure to read either becomes a DataError."""
    try:
        if path.exists() and not path.is_file():
            raise DataError(f"{path}: not a regular file; folders and pipes cannot be read")
        with pa.OSFile(os.fsencode(path)) as stored:
            yield stored, pa.input_stream(stored, compression=_CODECS.get(path.suffix.lower()))
    except (OSError, pa.ArrowInvalid) as error:
        errno = getattr(error, "errno", None)
        raise DataError(f"{path}: {os.strerror(errno) if errno else error}") from error


def read_head(path: Path) -> Head:
    with open_bytes(path) as (_, content):
        text = io.TextIOWrapper(content, encoding="utf-8-sig", errors="replace").read(_HEAD_CHARACTERS)
    if "\0" in text:
        raise DataError(
            f"{path}: not UTF-8 text; save it as UTF-8 CSV or TSV, plain or as {', '.join(_CODECS)}"
        )
    lines = text.split("\n")
    if len(text) == _HEAD_CHARACTERS and len(lines) > 1:
        lines.pop()  # It was cut short.

    separator = max(SEPARATORS, key=text.count)
    rows = [[cell.strip() for cell in next(csv.reader([line], delimiter=separator))] for line in lines]
    filled = [number for number, row in enumerate(rows) if any(row)]
    if not filled:
        raise DataError(f"{path}: the file has no rows")
    start = next((number for number in filled if not _is_title(rows[number])), filled[0])
    return Head(path, separator, [row for row in rows[start:] if any(row)], start + 1)


def _is_title(row: list[str]) -> bool:
    # A row of data that was cut short starts with its label, and must be reported, not passed over.
    cells = [cell for cell in row if cell]
    return len(cells) <= _MOST_TITLE_CELLS and not is_number(cells[0])
