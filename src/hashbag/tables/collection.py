"""What the pooled and the unpooled collection have in common as trainable modules."""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor

from hashbag.devices.accelerator import accelerator_of
from hashbag.devices.moving import move
from hashbag.tables import state
from hashbag.tables.config import specify
from hashbag.tables.group import TableGroup
from hashbag.tables.handle import Table
from hashbag.tables.interface import Tables
from hashbag.tables.lookup import lookup

if TYPE_CHECKING:
    from hashbag.ranks.world import World

Device = torch.device | str | int | None
Self = TypeVar("Self", bound="Collection")


class Collection(Tables):
    _state_prefix: ClassVar[str]  # TorchRec's, so that its state dicts load

    def __init__(self, tables: Iterable[Any], device: Device, seed: int, cache_bytes: int | None) -> None:
        super().__init__()
        accelerator = accelerator_of(torch.get_default_device() if device is None else torch.device(device))
        self._configs = list(tables)
        specs = [specify(config) for config in self._configs]
        if not specs:
            raise ValueError("a collection needs at least one table")
        home = accelerator.device if accelerator else "cpu"
        self.sentinel = torch.nn.Parameter(torch.zeros(1, dtype=torch.float32, device=home))
        self._group = TableGroup(specs, operator.index(seed) % 2**64, self.sentinel, _budget(cache_bytes))
        if torch.device(device or "cpu").type != "meta" and not any(spec.remote for spec in specs):
            _ = self._group.store
        self._name_outputs(specs)
        for config, spec in zip(self._configs, specs, strict=True):
            config.feature_names = list(spec.features)  # as TorchRec does; its models read them back

    @property
    def device(self) -> torch.device:
        """Where the outputs are."""
        return self._group.sentinel.parameter.device

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._name_outputs(self._group.specs)  # a pickle of 0.1.0 has only some of the names

    def table(self, name: str) -> Table:
        """The handle of one table."""
        return Table(self._group, self._index_of(name))

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        # Freezing goes by the sentinel alone, so that the enclosing model's call can undo it.
        super().requires_grad_(requires_grad)
        for table in sorted(self._group.frozen) if requires_grad else ():
            self._group.set_frozen(table, False)
        return self

    def _lookup(self, features: Any, pooled: bool, weighted: bool) -> Sequence[Tensor]:
        return lookup(self._group, features, pooled=pooled, training=self.training, weighted=weighted)

    @contextlib.contextmanager
    def _without_sentinel(self) -> Iterator[None]:
        """Lets torch convert, save or load whatever else a subclass holds."""
        sentinel, self._parameters["sentinel"] = self._parameters["sentinel"], None
        try:
            yield
        finally:
            self._parameters["sentinel"] = sentinel

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Rows and outputs are fp32 whatever the rest of the model is converted to.
        probe = fn(torch.zeros(1, device=self.device))
        if probe.is_cpu and probe.is_shared():
            raise RuntimeError(
                "hashbag's tables cannot be shared between processes: each would train its own"
            )
        if not probe.is_meta and probe.device != self.device:
            move(self._group, accelerator_of(probe.device), lambda: self._move_sentinel(probe.device))
        with self._without_sentinel():
            super()._apply(fn, recurse)
        return self

    def _move_sentinel(self, device: torch.device) -> torch.nn.Parameter:
        """By torch's own rules, under which optimizers that hold it usually keep it."""
        sentinel, self.sentinel.grad = self.sentinel, None
        super()._apply(lambda tensor: tensor.to(device) if tensor is sentinel else tensor, recurse=False)
        return self.sentinel

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state.save(self._group, destination, prefix + self._state_prefix)
        with self._without_sentinel():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        with self._without_sentinel():
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        state.load(self._group, state_dict, prefix + self._state_prefix, missing_keys, error_msgs)
        ours = state.keys(self._group, prefix + self._state_prefix)
        unexpected_keys[:] = [key for key in unexpected_keys if key not in ours]


def _budget(cache_bytes: int | None) -> int:
    if not hasattr(cache_bytes or 0, "__index__"):
        raise TypeError(f"cache_bytes must be an integer, but is {cache_bytes!r}")
    if not 0 <= (budget := operator.index(cache_bytes or 0)) <= 2**48:
        raise ValueError(f"cache_bytes must be from 0 to 2**48, but is {cache_bytes}")
    return budget


def groups_in(model: torch.nn.Module) -> list[TableGroup]:
    """The tables of every collection in `model`."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"expected a collection or a module that holds one, but got {type(model).__name__}; "
            "pass the model itself, not its parameters"
        )
    groups = list(
        dict.fromkeys(module._group for module in model.modules() if isinstance(module, Collection))
    )
    for name, count in collections.Counter(spec.name for group in groups for spec in group.specs).items():
        if count > 1:
            raise ValueError(f'two tables in the model are named "{name}"')
    return groups


def world_of(groups: Iterable[TableGroup]) -> "World | None":
    """What the groups are sharded over, if they are."""
    worlds = {group.world for group in groups}
    if len(worlds) > 1:
        raise ValueError(
            "these tables were not distributed together; call hashbag.distribute on the whole model"
        )
    return worlds.pop() if worlds else None
