"""What a save or a load is about: a model's tables, and the optimizers that were given with it."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hashbag import _engine
from hashbag.checkpoint.records import CollectionEntry, Config, Layout
from hashbag.optim.base import TableOptimizer
from hashbag.optim.parts import LocalParts
from hashbag.tables.collection import Collection, groups_in
from hashbag.tables.config import TableSpec
from hashbag.tables.group import TableGroup
from hashbag.tables.modules import EmbeddingCollection


@dataclasses.dataclass
class State:
    """One optimizer's state for one table."""

    optimizer: TableOptimizer
    position: int
    width: int

    @property
    def algorithm(self) -> Any:
        return self.optimizer._algorithm.name.lower()

    @property
    def group(self) -> dict[str, Any]:
        return self.optimizer.param_groups[self.position]

    def native(self) -> tuple[_engine.Optimizer, int]:
        assert isinstance(self.optimizer._parts, LocalParts)
        return self.optimizer._parts.native(self.position)

    def address(self) -> tuple[int, int]:
        """Tells it from every other optimizer's. Across ranks, the first call is a collective."""
        return self.optimizer._parts.number(), self.position


@dataclasses.dataclass(eq=False)
class Table:
    group: TableGroup
    index: int
    states: list[State] = dataclasses.field(default_factory=list)

    @property
    def spec(self) -> TableSpec:
        return self.group.specs[self.index]

    @property
    def seed(self) -> int:
        return self.group.seed_of(self.index)

    def layout(self) -> Layout:
        return Layout.of(Config.of(self.spec), [state.width for state in self.states])

    def token(self, link: str) -> int:
        """Stands for "this table and these very optimizers are as the chain has them at `link`"."""
        facts = repr((link, [state.address() for state in self.states]))
        return int.from_bytes(hashlib.blake2b(facts.encode(), digest_size=8).digest(), "little") | 1


class Subject:
    def __init__(self, model: torch.nn.Module, optimizers: Any) -> None:
        while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
            model = model.module if isinstance(model, DistributedDataParallel) else model._orig_mod  # type: ignore[assignment]
        self.model = model
        self.groups = groups_in(model)
        tables = {(group, t): Table(group, t) for group in self.groups for t in range(len(group.specs))}
        self.tables = list(tables.values())
        given = _listed(optimizers)
        self.others = [other for other in given if not isinstance(other, TableOptimizer)]
        for optimizer in (one for one in given if isinstance(one, TableOptimizer)):
            for position, (group, index) in enumerate(optimizer._tables()):
                spec = group.specs[index]
                if (group, index) not in tables:
                    raise ValueError(
                        f'the {type(optimizer).__name__} optimizer trains a table "{spec.name}" '
                        "that is not in this model"
                    )
                width = optimizer._layout.width(spec.dim)
                tables[group, index].states.append(State(optimizer, position, width))

    def summary(self) -> str:
        """What all trainers must have in common."""
        tables = {table.spec.name: [state.algorithm for state in table.states] for table in self.tables}
        return f"the tables and optimizers {tables}"

    def collections(self) -> list[CollectionEntry]:
        entries: dict[TableGroup, CollectionEntry] = {}
        for name, module in self.model.named_modules():
            if isinstance(module, Collection) and module._group not in entries:
                unpooled = isinstance(module, EmbeddingCollection)
                entries[module._group] = CollectionEntry(
                    plain_name(name),
                    "EmbeddingCollection" if unpooled else "EmbeddingBagCollection",
                    bool(getattr(module, "_is_weighted", False)),
                    bool(getattr(module, "_need_indices", False)),
                    [spec.name for spec in module._group.specs],
                )
        return list(entries.values())

    def set_seeds(self, seeds: dict[Table, int]) -> None:
        for table, seed in seeds.items():
            table.group.specs[table.index] = table.spec._replace(seed=seed)


def plain_name(name: str) -> str:
    """A module's or parameter's name, less what `torch.compile` adds."""
    return ".".join(word for word in name.split(".") if word != "_orig_mod")


def _listed(optimizers: Any) -> list[Any]:
    if optimizers is None:
        return []
    if isinstance(optimizers, Mapping):
        optimizers = optimizers.values()
    several = isinstance(optimizers, Iterable) and not hasattr(optimizers, "state_dict")
    given = list({id(one): one for one in (optimizers if several else [optimizers])}.values())
    for one in given:
        if not hasattr(one, "state_dict") or not hasattr(one, "load_state_dict"):
            raise TypeError(f"optimizers must have state_dict and load_state_dict, but one is {one!r}")
        if isinstance(one, torch.nn.Module) and groups_in(one):
            raise TypeError("a module with tables cannot be among the optimizers; make it part of the model")
    return given
