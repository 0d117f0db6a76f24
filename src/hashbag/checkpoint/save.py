"""`hashbag.save`."""

import dataclasses
import datetime
import os
from pathlib import Path
from typing import Any

import torch

from hashbag.checkpoint import dense, manifest, parts, trees
from hashbag.checkpoint.crew import Alone, crew_for
from hashbag.checkpoint.errors import CheckpointError
from hashbag.checkpoint.folder import Saving
from hashbag.checkpoint.records import (
    Config,
    Layer,
    Link,
    Manifest,
    OptimizerEntry,
    Part,
    TableEntry,
    TableOptimizerEntry,
)
from hashbag.checkpoint.subject import Subject, Table
from hashbag.checkpoint.tensors import Packer


@dataclasses.dataclass
class _Start:
    prefix: str
    head: str | None
    sound: list[str]
    """The tables that a delta could build on."""


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizers: Any,
    incremental: bool = False,
    extra: Any = None,
) -> None:
    """Makes the folder `path` hold the model, the optimizers and `extra`, atomically and durably.

    `optimizers` is one or several of anything with a state dict, or None. `incremental=True` adds only the
    changed rows and the deletions to the folder's chain; any other save replaces the chain. On a distributed
    model all trainers call it together, and rank 0's dense state and `extra` are kept.
    """
    crew = crew_for(model)
    with crew.checking():
        subject = Subject(model, optimizers)
        job = _Save(Path(path).absolute(), subject, extra)
    crew.agree(f"hashbag.save of {subject.summary()} with incremental={bool(incremental)}")
    job.run(crew, incremental)


class _Save:
    """Making one refuses whatever cannot be saved."""

    def __init__(self, folder: Path, subject: Subject, extra: Any) -> None:
        self._folder = folder
        self._tables = subject.tables
        self._saving = Saving(folder)
        self._packer = packer = Packer()
        self._old: Manifest | None = None
        others = [
            OptimizerEntry(
                type(other).__name__,
                trees.encode(dense.state_of(other, subject.model), f"{type(other).__name__}.{at}", packer),
            )
            for at, other in enumerate(subject.others)
        ]
        self._new = Manifest(
            chain=[],
            collections=subject.collections(),
            tables=[self._entry(table) for table in subject.tables],
            dense=trees.encode(dense.weights(subject.model), "model", packer),
            optimizers=others,
            extra=trees.encode(extra, "extra", packer),
            dense_parts=[],
        )

    def run(self, crew: Alone, incremental: bool) -> None:
        try:
            start = crew.lead(_Start, lambda: self._begin(incremental))
            surveys = crew.owners("survey", [(table, None) for table in self._tables])
            orders = []
            for table, entry, owners in zip(self._tables, self._new.tables, surveys, strict=True):
                entry.rows = sum(owner["rows"] for owner in owners)
                entry.steps = max(owner["steps"] for owner in owners)
                token = table.token(start.head) if start.head and entry.name in start.sound else None
                changes = all(owner["saved_as"] == token for owner in owners)
                orders.append((table, {"layout": table.layout(), "changes": changes}))
            written = crew.owners("write", orders, self._folder, prefix=start.prefix)
            deltas = {table.spec.name for table, order in orders if order["changes"]}
            crew.lead(type(None), lambda: self._commit(written, deltas))
            crew.owners("mark", [(table, table.token(start.prefix)) for table in self._tables])
        finally:
            self._saving.end(stragglers=crew.busy)

    def _entry(self, table: Table) -> TableEntry:
        name = table.spec.name
        optimizers = []
        for state in table.states:
            group = {key: value for key, value in state.group.items() if key != "params"}
            tree = trees.encode(group, f'the parameter group of table "{name}"', self._packer)
            optimizers.append(TableOptimizerEntry(state.algorithm, state.optimizer._count, state.width, tree))
        return TableEntry(name, Config.of(table.spec), table.seed, 0, 0, optimizers, [], [])

    def _begin(self, incremental: bool) -> _Start:
        self._saving.begin()
        if incremental:
            try:
                self._old = old = manifest.read(self._folder)
            except CheckpointError:
                pass
            else:
                sound = [table.name for table in old.tables if self._is_present(table)]
                return _Start(self._saving.prefix, old.chain[-1].id, sound)
        return _Start(self._saving.prefix, None, [])

    def _is_present(self, table: TableEntry) -> bool:
        try:
            for part in table.parts():
                parts.check_present(self._folder, part)
        except CheckpointError:
            return False
        return True

    def _commit(self, written: list[list[Any]], deltas: set[str]) -> None:
        new, prefix = self._new, self._saving.prefix
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        earlier = {}
        if self._old and deltas:
            new.chain, earlier = self._old.chain, {table.name: table.layers for table in self._old.tables}
        new.chain.append(Link(prefix, "incremental" if deltas else "full", now))
        for entry, owners in zip(new.tables, written, strict=True):
            erased, rows, entry.counts = (
                [Part(**part) for owner in owners for part in owner[kind]]
                for kind in ("erased", "rows", "counts")
            )
            entry.layers = earlier[entry.name] if entry.name in deltas else []
            if erased or rows or not entry.layers:
                entry.layers.append(Layer(prefix, erased, rows))
        new.dense_parts = self._packer.write(self._folder, prefix)
        self._saving.commit(new)
        self._saving.end()
