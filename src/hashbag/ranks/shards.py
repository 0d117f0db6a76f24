"""This rank's shards of a model's tables, and what trainers may ask of them besides lookups and steps."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from hashbag import _engine
from hashbag.checkpoint import shard
from hashbag.ranks.errand import Errand
from hashbag.ranks.job import Job
from hashbag.ranks.link import Traffic
from hashbag.tables.arrays import floats, from_dlpack, integers
from hashbag.tables.group import TableGroup


@dataclasses.dataclass
class ShardOptimizer:
    native: _engine.Optimizer
    tables: list[int]
    has_rows_here: bool
    limited: list[int]
    """The positions among `tables` of those that can be full."""


class Shards:
    """A method that trainers call takes what each of them sent here, and returns an answer for each."""

    WRITERS: ClassVar = {"write", "erase", "assign", "write_state", "writing_errand"}

    def __init__(self, job: Job, groups: Sequence[TableGroup], bucketing: _engine.Bucketing) -> None:
        self.specs = specs = [spec for group in groups for spec in group.specs]
        self.rank = job.rank
        self.ranks = _engine.Ranks(job.trainers, job.size - job.trainers, job.rank)
        configs = [spec.native(group.seed, group.cache_bytes > 0) for group in groups for spec in group.specs]
        cache_bytes = sum(group.cache_bytes for group in groups)
        remote = [spec.remote for spec in specs]
        self.store = _engine.Store(_engine.place(configs, remote, self.ranks, bucketing), 0, cache_bytes)
        self.client: _engine.Client | None = None
        self.traffic = Traffic()
        self.optimizers: dict[int, ShardOptimizer] = {}
        # On a memory rank, the algorithms that `serve` was given for each table.
        self.served: dict[int, set[str]] | None = None
        self.running: Errand | None = None
        self._bucketing = bucketing.name.lower()

    def owners(self, table: int) -> range:
        return range(*self.store.owners(table))

    def new_optimizer(self, algorithm: _engine.Algorithm, tables: list[int]) -> ShardOptimizer:
        return ShardOptimizer(
            _engine.Optimizer(self.store, algorithm, tables),
            tables,
            any(self.rank in self.owners(table) for table in tables),
            [position for position, table in enumerate(tables) if self.specs[table].row_limit],
        )

    def keep_optimizers(self, numbers: set[int]) -> None:
        self.optimizers = {number: kept for number, kept in self.optimizers.items() if number in numbers}

    def open_optimizer(self, asked: list[None], number: int, algorithm: str, tables: list[int]) -> list[None]:
        """A trainer has made its own."""
        if self.served is None:
            return asked
        for table in tables:
            if self.rank in self.owners(table) and algorithm not in self.served.get(table, ()):
                given = " and ".join(map(title, sorted(self.served.get(table, ())))) or "no optimizer"
                raise RuntimeError(
                    f'the trainers train table "{self.specs[table].name}" with {title(algorithm)}, '
                    f"but serve was given {given} for it"
                )
        self.optimizers[number] = self.new_optimizer(_engine.Algorithm[algorithm], tables)
        return asked

    def ids(self, asked: list[None], table: int) -> list[Tensor]:
        return [from_dlpack(self.store.ids(table))] * len(asked)

    def read(self, asked: list[Tensor], table: int) -> list[Tensor]:
        return [from_dlpack(self.store.read(table, integers(ids, "ids"))) for ids in asked]

    def read_state(self, asked: list[Tensor], number: int, position: int) -> list[Tensor]:
        native = self.optimizers[number].native
        return [from_dlpack(native.read_state(position, integers(ids, "ids"))) for ids in asked]

    def rows_with(self, asked: list[Tensor], table: int) -> list[int]:
        """How many rows the shard would have with these ids in it."""
        absent = self.store.count_absent(table, integers(torch.cat(asked).unique(), "ids"))
        return [self.store.stats(table)["rows"] + absent] * len(asked)

    def write(self, asked: list[list[Tensor]], table: int, first_wins: bool) -> list[None]:
        ids, rows = map(torch.cat, zip(*(asked[::-1] if first_wins else asked), strict=True))
        self.store.write(table, integers(ids, "ids"), floats(rows, "rows", 2))
        return [None] * len(asked)

    def erase(self, asked: list[Tensor], table: int) -> list[None]:
        self.store.erase(table, integers(torch.cat(asked), "ids"))
        return [None] * len(asked)

    def assign(self, asked: list[Any], tables: list[int]) -> list[None]:
        self.store.assign(tables, *_contents(asked))
        return [None] * len(asked)

    def write_state(self, asked: list[Any], number: int) -> list[None]:
        self.optimizers[number].native.write_state(*_contents(asked))
        return [None] * len(asked)

    def stats(self, asked: list[None], tables: list[int]) -> list[dict[str, Any]]:
        own = [
            self.store.stats(t) | {"bytes_sent": self.client.bytes(t) if self.client else 0} for t in tables
        ]
        return [{"tables": own, "traffic": dataclasses.asdict(self.traffic)}] * len(asked)

    def errand(self, asked: list[str | None], seconds: float) -> list[str | None]:
        """Starts the checkpoint step that one trainer may have sent, and waits a while for the running one.

        Its outcome is given once; None means that it is still at work.
        """
        if request := next(filter(None, asked), None):
            self.running = Errand(lambda: self._checkpoint_step(*json.loads(request)))
        outcome = self.running.wait(seconds) if self.running else Errand.NOTHING
        if outcome is not None:
            self.running = None
        return [outcome] * len(asked)

    writing_errand = errand

    def _checkpoint_step(self, step: str, wishes: list[Any], path: str | None, common: dict[str, Any]) -> Any:
        own = []
        for table, addresses, order in wishes:
            if self.rank in (owners := self.owners(table)):
                states = [(self.optimizers[number].native, position) for number, position in addresses]
                label = (
                    f"{self._bucketing} {owners.index(self.rank)}/{len(owners)}" if len(owners) > 1 else None
                )
                own.append(shard.Shard(self.store, table, self.specs[table], states, label, order))
        place = {} if path is None else {"path": path, "rank": self.rank}
        return shard.STEPS[step](own, **place, **common) if own else []

    def relay(self, asked: list[Any]) -> list[Any]:
        """Gives every trainer what the first one that has something sent."""
        return [next((message for message in asked if message is not None), None)] * len(asked)


def _contents(asked: list[Any]) -> tuple[list[Any], list[Any]]:
    """One trainer sends this rank its ids and rows of each table."""
    (pairs,) = (message for message in asked if message is not None)
    return [integers(ids, "ids") for ids, _ in pairs], [floats(rows, "rows", 2) for _, rows in pairs]


def title(algorithm: str) -> str:
    return algorithm if algorithm == "SGD" else algorithm.title().replace("_", "")
