"""Writes a model's tables to a serving file or to Parquet."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from hashbag import _engine
from hashbag.files import replacing
from hashbag.serving.team import Team, chunk_rows
from hashbag.tables.arrays import floats, from_dlpack, integers
from hashbag.tables.config import TableSpec
from hashbag.tables.interface import Pooled, Unpooled

DTYPES = ("fp32", "fp16", "int8", "int4")


class Sink(Protocol):
    def begin_table(self, spec: TableSpec, ids: Tensor) -> Tensor:
        """Returns the ids in the order in which it wants their rows."""

    def write(self, ids: Tensor, rows: Tensor) -> None: ...


def export(path: str | os.PathLike[str], model: torch.nn.Module, dtype: str = "fp32") -> None:
    """Writes the model's tables for `open`, with rows of "fp32", "fp16", "int8" or "int4".

    A path that ends in `.parquet` gets the columns table, id and vector. The file appears whole or not at
    all. On a distributed model all trainers call this together, and the first writes.
    """
    team = Team(model)
    with contextlib.ExitStack() as stack:
        with team.alone():
            _check(Path(path), dtype)
            sink = stack.enter_context(_sink(Path(path), team, dtype)) if team.leads else None
        for spec, table in team.tables:
            ids = table.ids()
            with team.alone():
                ids = sink.begin_table(spec, ids) if sink else ids
            for chunk in ids.split(chunk_rows(spec.dim)) if len(ids) else ():
                rows = table.read(chunk if sink else chunk[:0])
                with team.alone():
                    if sink:
                        sink.write(chunk, rows)
        with team.alone():
            stack.close()
    team.share("the end of hashbag.export")


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _check(path: Path, dtype: str) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {list(DTYPES)}, but is {dtype!r}")
    if _is_parquet(path) and dtype != "fp32":
        raise ValueError(f'a Parquet file holds "fp32" vectors; "{dtype}" is for serving files')


@contextlib.contextmanager
def _sink(path: Path, team: Team, dtype: str) -> Iterator[Sink]:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "an export is one file, but this is a folder", str(path))
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a device or a pipe, which an export would replace")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        if _is_parquet(path):
            from hashbag.serving.parquet import writing

            with writing(temporary) as sink:
                yield sink
        else:
            file = _ServingSink(temporary, team, dtype)
            yield file
            file.writer.finish()


class _ServingSink:
    def __init__(self, path: Path, team: Team, dtype: str) -> None:
        collections = [
            _engine.CollectionConfig(
                names,
                [spec.native() for spec in module._specs],
                isinstance(module, Pooled),
                isinstance(module, Pooled) and bool(module.is_weighted()),
                isinstance(module, Unpooled) and bool(module.need_indices()),
            )
            for module, names in team.modules.items()
        ]
        self.writer = _engine.ServingWriter(path, collections, dtype)

    def begin_table(self, spec: TableSpec, ids: Tensor) -> Tensor:
        return from_dlpack(self.writer.begin_table(integers(ids, "ids")))

    def write(self, ids: Tensor, rows: Tensor) -> None:
        self.writer.write(floats(rows, "rows", 2))
