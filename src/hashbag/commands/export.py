"""`hashbag export`."""

import json
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from hashbag.commands.common import AsJson, explaining_files, fail


class Precision(str, Enum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"
    INT4 = "int4"


def export(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="A checkpoint's folder.")],
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="The serving file, or a name that ends in .parquet.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Another way to give FILE.")] = None,
    dtype: Annotated[Precision, Option(help="Number format of a serving file's rows.")] = Precision.FP32,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint's tables as a frozen serving file, or as Parquet."""
    target = file or out
    if target is None or (file and out):
        fail("name one file to write, as in: hashbag export CHECKPOINT tables.hb")

    import hashbag as hb
    from hashbag.checkpoint import manifest, parts

    with explaining_files():
        if target.parent.resolve() == checkpoint.resolve() and (
            target.name == manifest.NAME or parts.NAME.fullmatch(target.name)
        ):
            fail(f"{target} is part of the checkpoint; choose another name")
        tables = hb.load_tables(checkpoint)
        hb.export(target, tables, dtype.value)
        rows, size = hb.stats(tables)["rows"], target.stat().st_size
    result = {"path": str(target), "dtype": dtype.value, "rows": rows, "bytes": size}
    typer.echo(
        json.dumps(result) if as_json else f"Wrote {rows:,} {dtype.value} rows to {target}: {size:,} bytes"
    )
