"""`hashbag inspect`."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from hashbag.commands.common import AsJson, explaining_files

_POLICIES = ("hash_size", "max_rows", "admit_after", "evict", "ttl_steps")


def inspect(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="A checkpoint's folder.")],
    verify: Annotated[bool, Option(help="Read every part and compare its checksum.")] = True,
    as_json: AsJson = False,
) -> None:
    """Show a checkpoint's tables, sizes and chain, and verify it."""
    import hashbag as hb

    with explaining_files():
        report = hb.inspect(checkpoint, verify)
    if as_json:
        typer.echo(json.dumps(_plain(report), allow_nan=False))
        return
    _print(
        ("Table", "Dimension", "Format", "Rows", "Bytes", "Steps", "Optimizer", "Limits"),
        map(_row, report["tables"]),
    )
    links = ("kind", "time", "rows", "deletions", "bytes")
    _print(
        ("Save", "Time", "Rows", "Deletions", "Bytes"),
        ([link[name] for name in links] for link in report["chain"]),
    )
    typer.echo(
        f"Format version {report['version']}; {report['bytes']:,} bytes, "
        f"{report['dense_bytes']:,} of them dense. "
        + ("Every checksum matches." if verify else "Checksums were not compared.")
    )


def _row(table: dict[str, Any]) -> list[Any]:
    config = table["config"]
    return [
        table["name"],
        config["embedding_dim"],
        config["dtype"],
        table["rows"],
        table["bytes"],
        table["steps"],
        ", ".join(optimizer["kind"] for optimizer in table["optimizers"]),
        " ".join(f"{name}={config[name]}" for name in _POLICIES if config[name] is not None),
    ]


def _print(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else _printable(cell) for cell in row))
        for column, cell in zip(table.columns, row, strict=True):
            column.justify = "right" if isinstance(cell, int) else "left"
    # Wide enough that no name is cut.
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table, "")


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _plain(item: Any) -> Any:
    """What JSON has no form for, such as a tensor in `extra`, becomes its text."""
    if isinstance(item, dict):
        return {str(key): _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(value) for value in item]
    exact = math.isfinite(item) if isinstance(item, float) else isinstance(item, str | int | None)
    return item if exact else repr(item)
