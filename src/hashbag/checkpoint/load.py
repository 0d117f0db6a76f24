"""`hashbag.load`."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch

from hashbag.checkpoint import folder, trees
from hashbag.checkpoint.crew import Alone, crew_for
from hashbag.checkpoint.dense import Restoration, check_same
from hashbag.checkpoint.fit import Match
from hashbag.checkpoint.records import Manifest
from hashbag.checkpoint.subject import Subject
from hashbag.checkpoint.tensors import Unpacker


def load(
    path: str | os.PathLike[str], model: torch.nn.Module, optimizers: Any = None, strict: bool = True
) -> Any:
    """Gives the model and the optimizers their saved state, and returns the `extra` that was saved with it.

    A checkpoint that is damaged, or does not fit, raises `CheckpointError` and changes nothing.
    `strict=False` allows added or removed tables and dense weights. On a distributed model all trainers call
    it together, whatever ranks saved it.
    """
    crew = crew_for(model)
    with crew.checking():
        subject, place = Subject(model, optimizers), Path(path).absolute()
    crew.agree(f"hashbag.load of {subject.summary()} with strict={bool(strict)}")
    with contextlib.ExitStack() as stack:
        contents = crew.lead(Manifest, lambda: stack.enter_context(folder.reading(place)))
        return Load(place, contents, subject, crew).run(strict)


class Load:
    def __init__(self, place: Path, contents: Manifest, subject: Subject, crew: Alone) -> None:
        self._folder, self._contents, self._subject, self._crew = place, contents, subject, crew
        self._unpacker = Unpacker(place, contents.dense_parts)
        self._matches: list[Match] = []

    def run(self, strict: bool) -> Any:
        self._crew.each(lambda: self._prepare(strict))
        self.tables(self._dense)
        self._dense.finish()
        self._subject.model.zero_grad()
        return self._extra

    def match(self, strict: bool) -> None:
        saved = {entry.name: entry for entry in self._contents.tables}
        tables = self._subject.tables
        if strict:
            check_same("tables", [table.spec.name for table in tables], list(saved))
        self._matches = [
            Match(table, saved[table.spec.name], self._unpacker, strict)
            for table in tables
            if table.spec.name in saved
        ]
        Match.check_steps(self._matches)

    def tables(self, dense: Restoration | None = None) -> None:
        """A blank table is filled as its parts are checked, since emptying it takes that back. The others'
        parts are read twice."""
        crew, matches = self._crew, self._matches
        surveys = crew.owners("survey", [(match.table, None) for match in matches])
        blank = {m for m, owners in zip(matches, surveys, strict=True) if all(o["blank"] for o in owners)}
        try:
            self._read(matches, blank)
            with crew.checking():
                if dense:
                    dense.try_out()
        except BaseException:
            if dense:
                dense.undo()
            with contextlib.suppress(RuntimeError):  # the ranks have lost contact, as the first error says
                crew.owners("clear", [(match.table, match.table.seed) for match in matches if match in blank])
            raise
        rest = [match for match in matches if match not in blank]
        try:
            self._read(rest, set(rest))
        except Exception as error:
            names = [match.entry.name for match in rest]
            raise RuntimeError(
                f"the load broke off, and left the tables {names} incomplete: {error}"
            ) from error
        for group in self._subject.groups:
            group.store.drop_gradients()
            for optimizer in group.optimizers:
                optimizer.reset_signal()
        for match in matches:
            match.restore_optimizers()
        self._subject.set_seeds({match.table: match.entry.seed for match in matches})
        head = self._contents.chain[-1].id
        crew.owners("mark", [(match.table, match.table.token(head)) for match in matches if match.is_exact()])

    def _prepare(self, strict: bool) -> None:
        contents, unpacker = self._contents, self._unpacker
        self.match(strict)
        if not self._crew.leads:
            folder.check_shared(self._folder, (dense.part for dense in contents.dense_parts))
        self._extra = trees.decode(contents.extra, "extra", unpacker)
        wanted = {type(other).__name__ for other in self._subject.others}
        others = [
            (entry.kind, trees.decode(entry.state, entry.kind, unpacker) if entry.kind in wanted else None)
            for entry in contents.optimizers
        ]
        weights = trees.decode(contents.dense, "dense state", unpacker)
        self._dense = Restoration(self._subject, weights, others, strict)
        unpacker.check_unread()

    def _read(self, matches: list[Match], applied: set[Match]) -> None:
        orders = [(m.table, {"entry": m.entry, "columns": m.columns, "apply": m in applied}) for m in matches]
        for match, rows in zip(matches, self._crew.owners("read", orders, self._folder), strict=True):
            if match in applied and sum(rows) != match.entry.rows:
                raise match.entry.miscounted(sum(rows))
