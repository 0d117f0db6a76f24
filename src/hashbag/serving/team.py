"""A model's tables, for work on a file that only the first trainer touches."""

import contextlib
from collections.abc import Iterator

import torch

from hashbag.tables.collection import groups_in, world_of
from hashbag.tables.interface import Tables

CHUNK_VALUES = 1 << 21


def chunk_rows(dim: int) -> int:
    """How many rows to handle at a time."""
    return min(CHUNK_VALUES // dim, 1 << 17)


class Team:
    """The trainers of a distributed model, or the one process of any other."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._world = world_of(groups_in(model))
        self.leads = self._world is None or self._world.job.rank == 0
        self.modules: dict[Tables, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, Tables):
                self.modules.setdefault(module, []).append(name)
        if not self.modules:
            raise ValueError("the model has no hashbag tables")
        self.tables = [(spec, module.table(spec.name)) for module in self.modules for spec in module._specs]

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """For a trainer's own work. If it fails, the others raise in their next operation on the tables."""
        with self._world.checking() if self._world else contextlib.nullcontext():
            yield

    def share(self, doing: str, number: int = 0) -> int:
        """Waits for all trainers, and returns the first one's number."""
        return self._world.vote(doing, number)[0] if self._world else number
