"""`hashbag.inspect` and `hashbag.load_tables`, which need no model."""

import collections
import dataclasses
import os
from pathlib import Path
from typing import Any

from torch.nn import Module

from hashbag.checkpoint import columns, folder, manifest, streams, trees
from hashbag.checkpoint.crew import Alone
from hashbag.checkpoint.errors import CheckpointError
from hashbag.checkpoint.load import Load
from hashbag.checkpoint.records import CollectionEntry, Manifest, TableEntry
from hashbag.checkpoint.subject import Subject
from hashbag.checkpoint.tensors import Unpacker
from hashbag.ranks.shards import title
from hashbag.tables.modules import EmbeddingBagCollection, EmbeddingCollection


def inspect(path: str | os.PathLike[str], verify: bool = True) -> dict[str, Any]:
    """A checkpoint's tables, optimizers, chain and `extra`. docs/checkpoints.md lists the keys.

    Every part must be there with its size. With `verify` they are all read, and their checksums compared.
    """
    place = Path(path).absolute()
    with folder.reading(place) as contents:
        unpacker = Unpacker(place, contents.dense_parts)
        modules = {name: entry.module for entry in contents.collections for name in entry.tables}
        report = {
            "version": manifest.VERSION,
            "verified": bool(verify),
            "bytes": sum(part.bytes for part in contents.parts()),
            "dense_bytes": sum(dense.part.bytes for dense in contents.dense_parts),
            "collections": [dataclasses.asdict(entry) for entry in contents.collections],
            "tables": [_table(table, modules[table.name], unpacker) for table in contents.tables],
            "optimizers": [entry.kind for entry in contents.optimizers],
            "chain": _chain(contents),
            "extra": trees.decode(contents.extra, "extra", unpacker),
        }
        if verify:
            unpacker.check_unread()
            for _ in streams.read(place, (s for table in contents.tables for s in columns.of_table(table))):
                pass
    return report


def load_tables(path: str | os.PathLike[str]) -> Module:
    """A checkpoint's collections with their rows, in this process, under their saved module names.

    If a bare collection was saved, that is what it returns.
    """
    place = Path(path).absolute()
    with folder.reading(place) as contents:
        tables = {table.name: table for table in contents.tables}
        root = Module()
        try:
            for entry in sorted(contents.collections, key=lambda entry: entry.module):
                root = _placed(
                    root, entry.module, _collection(entry, [tables[name] for name in entry.tables])
                )
        except (KeyError, ValueError, AttributeError) as error:
            raise CheckpointError(f"the collections in {place} cannot be made: {error}") from error
        job = Load(place, contents, Subject(root, None), Alone())
        job.match(strict=True)
        job.tables()
    return root


def _table(table: TableEntry, module: str, unpacker: Unpacker) -> dict[str, Any]:
    return {
        "name": table.name,
        "module": module,
        "config": dataclasses.asdict(table.config),
        "seed": table.seed,
        "steps": table.steps,
        "rows": table.rows,
        "admission_counts": sum(part.rows for part in table.counts),
        "bytes": sum(part.bytes for part in table.parts()),
        "optimizers": [
            {
                "kind": title(optimizer.algorithm.upper()),
                "step": optimizer.step,
                "group": trees.decode(optimizer.group, "parameter group", unpacker),
            }
            for optimizer in table.optimizers
        ],
    }


def _chain(contents: Manifest) -> list[dict[str, Any]]:
    """Only the newest link has dense state and admission counts."""
    sums: dict[str, collections.Counter[str]] = {
        link.id: collections.Counter(rows=0, deletions=0, bytes=0) for link in contents.chain
    }
    in_layers = 0
    for layer in (layer for table in contents.tables for layer in table.layers):
        for what, parts in (("rows", layer.rows), ("deletions", layer.erased)):
            size = sum(part.bytes for part in parts)
            sums[layer.link].update({what: sum(part.rows for part in parts), "bytes": size})
            in_layers += size
    sums[contents.chain[-1].id]["bytes"] += sum(part.bytes for part in contents.parts()) - in_layers
    return [dataclasses.asdict(link) | dict(sums[link.id]) for link in contents.chain]


def _collection(entry: CollectionEntry, tables: list[TableEntry]) -> Module:
    configs = [table.config.public(table.name) for table in tables]
    seed = tables[0].seed if tables else 0
    if entry.kind == "EmbeddingCollection":
        return EmbeddingCollection(configs, need_indices=entry.need_indices, seed=seed)
    return EmbeddingBagCollection(configs, entry.is_weighted, seed=seed)


def _placed(root: Module, name: str, module: Module) -> Module:
    if not name:
        return module
    *outer, last = name.split(".")
    if len(outer) > 100:
        raise ValueError(f"a module lies {len(outer)} deep")
    parent = root
    for word in outer:
        if word not in parent._modules:
            parent.add_module(word, Module())
        parent = parent.get_submodule(word)
    parent.add_module(last, module)
    return root
