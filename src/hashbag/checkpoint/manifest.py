"""Reads, checks and writes the manifest, whose replacement is what completes a save."""

import collections
import json
import re
import zlib
from pathlib import Path

from hashbag import _engine
from hashbag.checkpoint import parts, schema
from hashbag.checkpoint.errors import CheckpointError, NoCheckpointError
from hashbag.checkpoint.records import Manifest, TableEntry
from hashbag.files import replacing
from hashbag.tables.config import specify

NAME = "manifest.json"
FORMAT = "hashbag-checkpoint"
VERSION = 1
_MAX_BYTES = 1 << 28
_FIRST_LINE = '{{"format": "' + FORMAT + '", "version": {}, "crc32": {}, "checkpoint":\n'


def read(folder: Path) -> Manifest:
    content = read_bytes(folder)
    if content is None:
        raise NoCheckpointError(f"there is no checkpoint in {folder}: it has no {NAME}")
    return parse(content, folder / NAME)


def read_bytes(folder: Path) -> bytes | None:
    """Raises if the file is another program's, or of another version."""
    path = folder / NAME
    try:
        with parts.open_plain(path) as file:
            if (size := parts.size_of(file)) > _MAX_BYTES:
                raise CheckpointError(f"{path} is too large to be a checkpoint's manifest: {size} bytes")
            content = file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    start = re.match(rb'\s*{\s*"format":\s*"%s",\s*(?:"version":\s*(\d{1,20}))?' % FORMAT.encode(), content)
    if start is None:
        raise CheckpointError(f"{path} is damaged, or is not the manifest of a hashbag checkpoint")
    if start[1] and int(start[1]) != VERSION:
        raise CheckpointError(
            f"{path} has format version {int(start[1])}, but this hashbag knows only version {VERSION}"
        )
    return content


def parse(content: bytes, path: Path) -> Manifest:
    first, newline, rest = content.partition(b"\n")
    if first + newline != _FIRST_LINE.format(VERSION, zlib.crc32(rest)).encode():
        raise CheckpointError(f"{path} is damaged: its checksum does not match")
    try:
        manifest = schema.build(Manifest, json.loads(content)["checkpoint"], "checkpoint")
        _check(manifest)
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path} is unsound: {error}") from error
    return manifest


def write(folder: Path, manifest: Manifest) -> None:
    rest = json.dumps(manifest, default=schema.fields_of, allow_nan=False).encode() + b"}\n"
    content = _FIRST_LINE.format(VERSION, zlib.crc32(rest)).encode() + rest
    if len(content) > _MAX_BYTES:
        raise CheckpointError(
            f"the manifest would have {len(content)} bytes, and its limit is {_MAX_BYTES}; "
            "compact the chain, or put the large lists of `extra` into tensors"
        )
    with replacing(folder / NAME) as temporary:
        temporary.write_bytes(content)


def _check(manifest: Manifest) -> None:
    links = [link.id for link in manifest.chain]
    names = [table.name for table in manifest.tables]
    for what, items in (
        ("link", links),
        ("table", names),
        ("module", [collection.module for collection in manifest.collections]),
        ("part", [part.file for part in manifest.parts()]),
        ("tensor", [piece.name for dense in manifest.dense_parts for piece in dense.pieces]),
    ):
        for item, count in collections.Counter(items).items():
            _require(count == 1, f"the {what} {item!r} is listed twice")
    kinds = [link.kind for link in manifest.chain]
    _require(kinds[:1] == ["full"] and "full" not in kinds[1:], "the chain must start at its one full save")
    held = [name for collection in manifest.collections for name in collection.tables]
    _require(held == names, f"the collections hold the tables {held}, but there are {names}")
    for part in manifest.parts():
        _require(parts.NAME.fullmatch(part.file), f"a part cannot be named {part.file!r}")
        _require(part.rows <= part.bytes <= parts.MAX_BYTES, f"the part {part.file} has an impossible size")
    places = {link: place for place, link in enumerate(links)}
    for table in manifest.tables:
        _check_table(table, places)


def _check_table(table: TableEntry, places: dict[str, int]) -> None:
    name = f'table "{table.name}"'
    _engine.validate([specify(table.config.public(table.name)).native()])
    order = [places.get(layer.link, -1) for layer in table.layers]
    _require(order and order[0] >= 0 and order == sorted(set(order)), f"{name} has layers outside the chain")
    least, *changed = (sum(part.rows for part in layer.rows) for layer in table.layers)
    erased = sum(part.rows for layer in table.layers for part in layer.erased)
    _require(
        least - erased <= table.rows <= least + sum(changed) and table.config.hash_size in (None, table.rows),
        f"{name} cannot have {table.rows} rows",
    )
    _require(not (erased and table.config.hash_size), f"{name} has a hash_size, and so no erased ids")
    for count in (table.steps, *(optimizer.step for optimizer in table.optimizers)):
        _require(count < 2**62, f"{name} cannot have taken {count} steps")
    for optimizer in table.optimizers:
        _require(optimizer.width <= 2 * table.config.embedding_dim, f"{name} has too wide an optimizer state")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise CheckpointError(fault)
