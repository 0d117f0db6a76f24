"""Streams delimited text files of known layout through pyarrow into encoded samples."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import torch
from pyarrow import csv

from hashbag import _features
from hashbag.data.head import open_bytes
from hashbag.data.samples import Chunk, DataError, Samples, Schema

_BLOCK_BYTES = 1 << 20
_SHOWN_CHARACTERS = 40
_RAGGED_ROW = re.compile(r"Row #(\d+): Expected \d+ columns, got (\d+): (.*)", re.DOTALL)
_COMPLAINTS = {
    _features.Fault.LABEL: "but must be 0 or 1",
    _features.Fault.NUMBER: (
        "but must be empty or a plain number such as 1382, -1 or 2.5, with nothing that could be a "
        "thousands separator"
    ),
    _features.Fault.LINE_BREAK: "which runs on into the next line; look for a stray quote",
}


@dataclass(frozen=True)
class Layout:
    """Where one file keeps a schema's features. Columns are counted from 0."""

    path: Path
    separator: str
    lines_before: int
    width: int
    label: int
    dense: Sequence[int]
    sparse: Sequence[int]


@dataclass(frozen=True)
class TextFiles:
    """A source that reads its files one after another."""

    schema: Schema
    layouts: Sequence[Layout]

    def chunks(self) -> Iterator[Chunk]:
        sizes = [layout.path.stat().st_size for layout in self.layouts]
        before, total = 0, sum(sizes)
        for layout, size in zip(self.layouts, sizes, strict=True):
            for samples, position in _read(layout, self.schema):
                yield samples, (before + position) / total
            before += size


def _read(layout: Layout, schema: Schema) -> Iterator[tuple[Samples, int]]:
    """Yields a file's samples, and how many of its stored bytes have been read."""
    skip, line = layout.lines_before, layout.lines_before + 1
    with open_bytes(layout.path) as (stored, content):
        for block in _blocks(content, layout.path):
            for batch in _parse(block, layout, skip, line):
                yield _encode(batch, layout, schema, line), stored.tell()
                line += batch.num_rows
            skip = 0


def _blocks(content: pa.NativeFile, path: Path) -> Iterator[bytes]:
    """Cuts a stream at line ends. Arrow's own streaming reader could not go on after a line of spaces."""
    rest = b""
    while data := content.read(_BLOCK_BYTES):
        data = rest + data
        # A carriage return at the very end may be the first half of a CRLF.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if len(data) - end > _BLOCK_BYTES:
            raise DataError(f"{path}: a line is longer than {_BLOCK_BYTES:,} bytes")
        if end:
            yield data[:end]
        rest = data[end:]
    if rest:
        yield rest


def _parse(block: bytes, layout: Layout, skip: int, line: int) -> list[pa.RecordBatch]:
    """Gives one row a line, blank ones too, so that row numbers are line numbers."""
    with suppress(pa.ArrowInvalid):
        return _split_cells(block, layout, skip)
    # To Arrow a line of spaces or of a few separators is a short row. They are rare, so look only now.
    blank_line = rf"(?<![^\r\n])[ \t{layout.separator}]+(?![^\r\n])"
    blank_row = layout.separator * (layout.width - 1)
    try:
        return _split_cells(re.sub(blank_line.encode(), blank_row.encode(), block), layout, skip)
    except pa.ArrowInvalid as error:
        if not (ragged := _RAGGED_ROW.search(str(error))):
            raise
        row, found, text = ragged.groups()
        raise DataError(
            f"{layout.path}, line {line + int(row) - 1 - skip}: expected {layout.width} cells, "
            f"but found {found} in {_shown(text)}"
        ) from error


def _split_cells(block: bytes, layout: Layout, skip: int) -> list[pa.RecordBatch]:
    # Arrow must own the bytes and hold no Python callback: if one of its threads lets go of a Python object
    # while the interpreter exits, the process aborts.
    owned = pa.BufferOutputStream()
    owned.write(block)
    names = [str(column) for column in range(layout.width)]
    table = csv.read_csv(
        owned.getvalue(),
        # Arrow numbers the rows in its messages only when it runs on one thread.
        csv.ReadOptions(column_names=names, skip_rows=skip, block_size=len(block) + 1, use_threads=False),
        csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=False),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
    )
    return list(table.to_batches())


def _encode(batch: pa.RecordBatch, layout: Layout, schema: Schema, line: int) -> Samples:
    out = Samples.empty(batch.num_rows, schema)
    arrow_schema, arrow_array = batch.__arrow_c_array__()
    roles = layout.label, layout.dense, layout.sparse
    encoded = _features.encode(
        arrow_schema, arrow_array, *roles, out.labels, out.dense, out.ids, torch.get_num_threads()
    )
    if bad := encoded.bad_cell:
        cell = batch.column(bad.column)[bad.row].as_py().decode(errors="replace")
        columns = (layout.label, *layout.dense, *layout.sparse)
        names = dict(zip(columns, ("the label", *schema.dense, *schema.sparse), strict=True))
        name = names.get(bad.column, "an unused cell")
        raise DataError(
            f"{layout.path}, line {line + bad.row}: {name} (column {bad.column + 1}) is {_shown(cell)}, "
            f"{_COMPLAINTS[bad.fault]}"
        )
    return out[: encoded.samples]


def _shown(text: str) -> str:
    if not text.strip():
        return "empty"
    return repr(text[:_SHOWN_CHARACTERS]) + "..." * (len(text) > _SHOWN_CHARACTERS)
