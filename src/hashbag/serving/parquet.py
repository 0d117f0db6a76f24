"""Ids and vectors in Parquet files, a bounded batch at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import Tensor

from hashbag.serving.team import chunk_rows
from hashbag.tables.config import DTYPES, TableSpec

_SCHEMA = pa.schema([("table", pa.string()), ("id", pa.int64()), ("vector", pa.list_(pa.float32()))])
_LISTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)


class Writer:
    def __init__(self, file: pq.ParquetWriter) -> None:
        self._file = file
        self._name = ""

    def begin_table(self, spec: TableSpec, ids: Tensor) -> Tensor:
        self._name = spec.name
        return ids

    def write(self, ids: Tensor, rows: Tensor) -> None:
        offsets = np.arange(len(ids) + 1, dtype=np.int32) * rows.shape[1]
        vectors = pa.ListArray.from_arrays(offsets, rows.numpy().ravel())
        columns = [pa.repeat(self._name, len(ids)), ids.numpy(), vectors]
        self._file.write_batch(pa.record_batch(columns, schema=_SCHEMA))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Writer]:
    # Learned floats hardly compress.
    options = {"compression": "none", "use_dictionary": ["table"], "write_page_checksum": True}
    with path.open("xb") as stream, pq.ParquetWriter(stream, _SCHEMA, **options) as file:
        yield Writer(file)


@contextlib.contextmanager
def reading(path: Path, specs: dict[str, TableSpec], table: str | None) -> Iterator["Reader"]:
    # Opened here, so that pyarrow never takes a path for the address of a remote store.
    with path.open("rb") as stream:
        with _naming(path):
            file = pq.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            reader = Reader(path, file, specs, table)
        yield reader


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        # pyarrow reports some damage as an OSError with no code.
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        cause = "" if type(error) is ValueError else "it is damaged, or is not a Parquet file: "
        raise ValueError(f"cannot load vectors from {path}: {cause}{error}") from error


class Reader:
    """Each iteration reads the file anew, and yields a table's name with some of its ids and fp32 vectors."""

    def __init__(
        self, path: Path, file: pq.ParquetFile, specs: dict[str, TableSpec], table: str | None
    ) -> None:
        self._path, self._file, self._specs, self._only = path, file, specs, table
        self._id, self._vector = self._column("id"), self._column("vector")
        self._table = self._column("table") if self._matches("table") else None
        if self._table is None and table is None:
            if len(specs) > 1:
                raise ValueError(f'it has no column "table", so pass table= one of {list(specs)}')
            (self._only,) = specs
        if not pa.types.is_integer(_plain(self._id.type)):
            raise ValueError(f'column "{self._id.name}" must hold integers, but holds {self._id.type}')
        kind = _plain(self._vector.type)
        if not any(is_list(kind) for is_list in _LISTS) or not (
            pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)
        ):
            raise ValueError(f'column "{self._vector.name}" must hold lists of numbers, but holds {kind}')

    def __iter__(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        columns = [field.name for field in (self._table, self._id, self._vector) if field is not None]
        rows = chunk_rows(max(spec.dim for spec in self._specs.values()))
        with _naming(self._path):
            for batch in self._file.iter_batches(rows, columns=columns):
                for name, part in self._by_table(batch):
                    yield name, *self._convert(self._specs[name], part)

    def _matches(self, name: str) -> list[pa.Field]:
        return [field for field in self._file.schema_arrow if field.name.strip().casefold() == name]

    def _column(self, name: str) -> pa.Field:
        fields = self._matches(name)
        if len(fields) != 1:
            raise ValueError(f'it needs one column "{name}", but has {self._file.schema_arrow.names}')
        return fields[0]

    def _by_table(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        if self._table is None:
            yield str(self._only), batch
            return
        names = batch[self._table.name].cast(pa.string())
        for name in names.unique().to_pylist():
            if name is None:
                raise ValueError(f'column "{self._table.name}" has an empty cell')
            if self._only is None and name not in self._specs:
                raise ValueError(
                    f'it has vectors for table "{name}", but the model has only {list(self._specs)}; '
                    "pass table= to load one table"
                )
            if self._only in (None, name):
                yield name, batch.filter(pc.equal(names, name))

    def _convert(self, spec: TableSpec, batch: pa.RecordBatch) -> tuple[Tensor, Tensor]:
        given, vectors = (batch[field.name].cast(_plain(field.type)) for field in (self._id, self._vector))
        if given.null_count:
            raise ValueError(f'column "{self._id.name}" has an empty cell')

        def vector(position: int) -> str:
            return f'the vector of id {given[position].as_py()} for table "{spec.name}"'

        lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
        if (wrong := np.flatnonzero(lengths != spec.dim)).size:
            raise ValueError(f"{vector(wrong[0])} has {lengths[wrong[0]]} values, not {spec.dim}")
        values = vectors.flatten()
        with np.errstate(over="ignore"):
            rows = torch.from_numpy(values.to_numpy(zero_copy_only=False).astype(np.float32))
        if (wrong := np.flatnonzero(~rows.to(DTYPES[spec.dtype]).isfinite().numpy())).size:
            raise ValueError(
                f"{vector(wrong[0] // spec.dim)} has the value {values[wrong[0]].as_py()}, "
                f"which is no finite {spec.dtype} number"
            )
        # uint64 keeps its bits, as it does in a lookup.
        return torch.from_numpy(given.to_numpy().astype(np.int64)), rows.view(-1, spec.dim)


def _plain(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind
