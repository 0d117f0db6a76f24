"""What makes the engine's fused update a `torch.optim.Optimizer`."""

import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from hashbag import _engine
from hashbag.optim.parts import LocalParts, Selection, ShardedParts
from hashbag.optim.placed import PlacedParts
from hashbag.optim.signal import SharedSignal
from hashbag.optim.state import StateLayout
from hashbag.tables.collection import groups_in, world_of
from hashbag.tables.group import TableGroup
from hashbag.tables.sentinel import watched_scalar

_SCALED_BY_TORCH = (
    "the model's gradients were scaled after backward(), as torch.nn.utils.clip_grad_norm_ does, but that "
    "cannot reach the tables. Use hashbag.optim.clip_grad_norm_(model, max_norm), or scale the loss; if the "
    "dense optimizer edits gradients in place, step it last"
)


class TableOptimizer(torch.optim.Optimizer):
    """Has one parameter group for each table, whose name is the group's `"table"`.

    A group's parameter is a private scalar. The first one's gradient is the signal to and from `GradScaler`:
    infinite once a table's gradient has overflowed, and otherwise 1, until `unscale_` multiplies it.
    """

    _algorithm: ClassVar[_engine.Algorithm]
    _layout: ClassVar[StateLayout]
    _step_supports_amp_scaling = True

    def __init__(
        self, model: torch.nn.Module, tables: Iterable[str] | None, defaults: dict[str, Any]
    ) -> None:
        for name, value in defaults.items():
            if name != "betas" and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, but is {value}")
        groups = groups_in(model)
        selection = _select(groups, tables)
        names = [group.specs[table].name for group, chosen in selection for table in chosen]
        scalars = [torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True) for _ in names]
        super().__init__(
            [{"params": [p], "table": name} for p, name in zip(scalars, names, strict=True)], defaults
        )
        self._attach(selection, groups)

    def _attach(self, selection: Selection, model_groups: list[TableGroup]) -> None:
        self._selection = selection
        self._model_groups = model_groups
        self._world = world_of(group for group, _ in selection)
        self._parts = self._new_parts()
        self._steps = 0
        self._connect_signal()
        for group, _ in selection:
            group.optimizers.add(self)
        for group in model_groups:
            group.siblings.update(other for other in model_groups if other is not group)

    def _new_parts(self, like: LocalParts | None = None) -> LocalParts | ShardedParts:
        if self._world is not None:
            return ShardedParts(self._selection, self._algorithm, self._world)
        placed = any(group.accelerator for group, _ in self._selection)
        return (PlacedParts if placed else LocalParts)(self._selection, self._algorithm, like)

    def _connect_signal(self) -> None:
        self._signal, tensor = watched_scalar(1.0)
        if self._world is not None or any(group.accelerator for group in self._model_groups):
            tensor = SharedSignal.of(tensor, self._look_for_overflow)
        self.param_groups[0]["params"][0].grad = self._signal_tensor = tensor

    def follow_tables(self) -> None:
        if isinstance(self._parts, LocalParts):
            self._parts = self._new_parts(self._parts)
        self._connect_signal()
        self.reset_signal()

    def count_replays(self) -> None:
        if type(self._parts) is PlacedParts:
            self._steps += self._parts.replayed()

    @property
    def _count(self) -> int:
        """The steps so far."""
        self.count_replays()
        return self._steps

    @_count.setter
    def _count(self, steps: int) -> None:
        self.count_replays()
        self._steps = steps

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_selection"):
            raise ValueError(
                "a hashbag optimizer trains tables only; give dense parameters a torch optimizer"
            )
        super().add_param_group(param_group)

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Sums each touched row's gradient since the last step, and uses it up in one update."""
        # torch's wrapper runs hooks and names the step for the profiler. It takes a tenth of a small batch's
        # time, so it is used only when one of them is there.
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        )
        return _wrapped_step(self, closure) if watched else self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._update()
        except BaseException:
            # GradScaler removes these only after a step that returns, and would build on them in a retry.
            self.__dict__.pop("found_inf", None)
            self.__dict__.pop("grad_scale", None)
            raise
        return loss

    def _update(self) -> None:
        scale = self._unscale()
        found_inf = getattr(self, "found_inf", None)  # GradScaler sets this and grad_scale around a step
        if found_inf is None:
            if scale != 1:
                self._fail(RuntimeError(f"{_SCALED_BY_TORCH}. After unscale_, step through the GradScaler"))
        elif found_inf.item():
            self.zero_grad()
            return
        elif (grad_scale := getattr(self, "grad_scale", None)) is not None:
            scale /= float(grad_scale)
        for group, _ in self._selection:
            if group.sentinel.scaled(scale) and group.store.has_gradient():
                self._fail(RuntimeError(_SCALED_BY_TORCH))

        self.count_replays()
        self._steps += self._parts.step(self.param_groups, self._steps + 1, scale)
        self._signal[0] = 1.0

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients of this optimizer's tables."""
        self._parts.drop_gradients()
        self._signal[0] = 1.0

    def reset_signal(self) -> None:
        self._signal[0] = math.inf if self._parts.overflowed() else 1.0

    def _look_for_overflow(self) -> None:
        # A scaler on an accelerator has only begun to copy its scale and its flag to the signal's CPU.
        for accelerator in {group.accelerator for group in self._model_groups}:
            if accelerator:
                accelerator.synchronize()
        if isinstance(self._parts, PlacedParts) and self._parts.overflowed_on_device():
            self._signal[0] = math.inf
        if self._world and any(self._world.vote("GradScaler's check", not math.isfinite(self._signal[0]))):
            self._signal[0] = math.inf

    def _fail(self, error: Exception) -> NoReturn:
        self._selection[0][0].fail(error)

    def unscale_factors(self, group: TableGroup) -> dict[int, float]:
        # An optimizer that is no longer used may still be alive; it must not speak for its tables.
        factor = self._unscale()
        return {} if factor == 1 else dict.fromkeys(dict(self._selection)[group], factor)

    def _unscale(self) -> float:
        # Without a scaler, an overflow spoils only its own rows.
        return self._signal[0] if math.isfinite(self._signal[0]) else 1.0

    def _tables(self) -> list[tuple[TableGroup, int]]:
        return [(group, table) for group, chosen in self._selection for table in chosen]

    def _export(self) -> list[dict[str, Any]]:
        entries = []
        for position, (group, table) in enumerate(self._tables()):
            entry: dict[str, Any] = {"step": self._count}
            if self._layout.names:
                ids = entry["ids"] = group.ids(table)
                entry.update(
                    self._layout.split(self._parts.read_state(position, ids), group.specs[table].dim)
                )
            entries.append(entry)
        return entries

    def _import(self, entries: list[dict[str, Any]]) -> None:
        try:
            for entry, (group, table) in zip(entries, self._tables(), strict=True):
                self._layout.check(entry, group.specs[table])
        except Exception as error:
            self._fail(error)
        parts = self._new_parts()
        if self._layout.names:
            parts.write_state([(entry["ids"].cpu(), self._layout.join(entry)) for entry in entries])
        self._parts = parts
        self._count = int(entries[0]["step"])

    def state_dict(self) -> dict[str, Any]:
        """Each table's entry in `"state"` has the step count, the ids, and their state."""
        for group, entry in zip(self.param_groups, self._export(), strict=True):
            self.state[group["params"][0]] = entry
        try:
            return super().state_dict()
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """An id that its table lacks is inserted, so the model's state may be loaded before or after."""
        names = [group["table"] for group in self.param_groups]
        saved = {group.get("table"): group for group in state_dict["param_groups"]}
        if set(saved) != set(names):
            self._fail(
                ValueError(f"this optimizer has the tables {names}, but the saved one had {list(saved)}")
            )
        self._import([state_dict["state"].get(saved[name]["params"][0], {}) for name in names])
        super().load_state_dict({"state": {}, "param_groups": [saved[name] for name in names]})

    def __getstate__(self) -> dict[str, Any]:
        if self._world is not None:
            raise RuntimeError("an optimizer of sharded tables cannot be copied or pickled; use state_dict()")
        return {**super().__getstate__(), "tables": (self._selection, self._model_groups, self._export())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        tables = state.pop("tables", None)  # absent when torch's load_state_dict calls this
        super().__setstate__(state)
        if tables is not None:
            selection, model_groups, entries = tables
            self._attach(selection, model_groups)
            self._import(entries)


_wrapped_step = torch.optim.Optimizer.profile_hook_step(TableOptimizer._step)


def _select(groups: list[TableGroup], tables: Iterable[str] | None) -> Selection:
    if isinstance(tables, str):
        raise TypeError(f"tables must be a list of names, but is the string {tables!r}")
    known = [spec.name for group in groups for spec in group.specs]
    wanted = set(known if tables is None else tables)
    if unknown := wanted.difference(known):
        raise ValueError(f"the model has no tables named {sorted(unknown)}; its tables are {known}")
    if not wanted:
        raise ValueError("the optimizer was given no hashbag tables")
    selection = [
        (group, [t for t, spec in enumerate(group.specs) if spec.name in wanted]) for group in groups
    ]
    return [(group, chosen) for group, chosen in selection if chosen]
