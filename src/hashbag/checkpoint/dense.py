"""The state of everything but the tables: dense weights and buffers, torch optimizers, and schedulers."""

import collections
import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hashbag.checkpoint.errors import CheckpointError
from hashbag.checkpoint.subject import Subject, plain_name
from hashbag.tables.collection import Collection


def weights(model: Module) -> dict[str, Any]:
    return {plain_name(key): value for key, value in _state_dict(model).items()}


def state_of(other: Any, model: Module) -> dict[str, Any]:
    """A torch optimizer's comes with its parameters' names and shapes."""
    state = {"state_dict": other.state_dict()}
    if isinstance(other, torch.optim.Optimizer):
        state["parameters"] = _parameters(other, model)
    return state


class Restoration:
    """Making one checks that the saved state fits."""

    def __init__(self, subject: Subject, dense: Any, others: list[tuple[str, Any]], strict: bool) -> None:
        self._model = subject.model
        self._before: list[tuple[Any, Any]] = []
        try:
            self._weights = _fitted_weights(subject.model, dense, strict)
            self._states = [
                (other, _fitted_state(other, saved, subject.model, strict))
                for other, saved in _paired(subject.others, others, strict)
            ]
        except CheckpointError:
            raise
        except (TypeError, LookupError, AttributeError, ValueError) as error:
            raise CheckpointError(f"the checkpoint's dense state is unsound: {error!r}") from error

    def try_out(self) -> None:
        """Loads all whose own code may yet refuse. `undo` takes that back."""
        for other, state in self._states:
            # Optimizers and schedulers replace their state, where modules overwrite it.
            before = other.state_dict()
            self._before.append((other, copy.deepcopy(before) if isinstance(other, Module) else before))
            with _refusing(type(other).__name__):
                other.load_state_dict(state)
        if any(key.endswith("_extra_state") for key in self._weights):
            self._before.append((self._model, copy.deepcopy(_state_dict(self._model))))
            self.finish()

    def undo(self) -> None:
        with _without_tables(self._model):
            while self._before:
                owner, state = self._before.pop()
                owner.load_state_dict(state)

    def finish(self) -> None:
        with _without_tables(self._model), _refusing("the model"):
            self._model.load_state_dict(self._weights, strict=False)


def _state_dict(model: Module) -> dict[str, Any]:
    with _without_tables(model):
        return model.state_dict()


@contextlib.contextmanager
def _without_tables(model: Module) -> Iterator[None]:
    """Has the collections save and load as plain modules, so that no table is copied."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, Collection):
                stack.enter_context(module._without_sentinel())
                for method in ("_save_to_state_dict", "_load_from_state_dict"):
                    vars(module)[method] = functools.partial(getattr(Module, method), module)
                    stack.callback(vars(module).pop, method)
        yield


@contextlib.contextmanager
def _refusing(who: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{who} refuses its saved state: {error!r}") from error


def _fitted_weights(model: Module, saved: dict[str, Any], strict: bool) -> dict[str, Any]:
    state = _state_dict(model)
    keys = {plain_name(key): key for key in state}
    if strict:
        check_same("dense weights", list(keys), list(saved))
    for name, key in keys.items():
        own = state.pop(key)
        if name not in saved:
            continue
        state[key] = saved[name]
        if (
            isinstance(own, Tensor)
            and not key.endswith("_extra_state")
            and not torch.nn.parameter.is_lazy(own)
        ):
            if own.is_meta:
                raise CheckpointError(f"{name} is on the meta device, where nothing can be loaded")
            _check_shape(name, tuple(own.shape), tuple(saved[name].shape))
            if own.layout != saved[name].layout:
                raise CheckpointError(f"{name} is {own.layout}, but was saved as {saved[name].layout}")
    return state


def _paired(others: list[Any], saved: list[tuple[str, Any]], strict: bool) -> Iterator[tuple[Any, Any]]:
    """By class, and then by order."""
    given = collections.Counter(type(other).__name__ for other in others)
    kinds = [kind for kind, _ in saved]
    for kind, count in given.items():
        if kinds.count(kind) != count and (strict or kind in kinds or set(kinds) - set(given)):
            raise CheckpointError(
                f"the load was given {count} {kind}, but the checkpoint's dense optimizers are {kinds}"
            )
        own = (other for other in others if type(other).__name__ == kind)
        yield from zip(own, (state for its_kind, state in saved if its_kind == kind), strict=False)


def _fitted_state(other: Any, saved: dict[str, Any], model: Module, strict: bool) -> Any:
    kind, state = type(other).__name__, saved["state_dict"]
    if not isinstance(other, torch.optim.Optimizer):
        if hasattr(other, "base_lrs"):
            _check_groups(kind, len(other.base_lrs), len(state["base_lrs"]))
        return state
    own, now = _parameters(other, model), other.state_dict()["param_groups"]
    _check_groups(kind, len(own), len(state["param_groups"]))
    fitted = {key: value for key, value in state["state"].items() if not isinstance(key, int)}
    groups = []
    for shapes, group, was, saved_group in zip(
        own, now, saved["parameters"], state["param_groups"], strict=True
    ):
        if strict:
            check_same(f"parameters of {kind}", list(shapes), list(was))
        numbers = dict(zip(was, saved_group["params"], strict=True))
        for name, number in zip(shapes, group["params"], strict=True):
            if name in was:
                _check_shape(f"{kind}'s parameter {name}", shapes[name], was[name])
                if numbers[name] in state["state"]:
                    fitted[number] = state["state"][numbers[name]]
        groups.append(group | {k: v for k, v in saved_group.items() if k not in ("params", "param_names")})
    return {**state, "state": fitted, "param_groups": groups}


def _parameters(optimizer: torch.optim.Optimizer, model: Module) -> list[dict[str, tuple[int, ...] | None]]:
    """Each group's shapes by name. A parameter outside the model is named by its place."""
    names = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
    groups = []
    for group in optimizer.param_groups:
        shapes: dict[str, tuple[int, ...] | None] = {}
        for at, parameter in enumerate(group["params"]):
            name = names.get(id(parameter))
            lazy = torch.nn.parameter.is_lazy(parameter)
            shapes[f"#{at}" if name is None or name in shapes else name] = (
                None if lazy else tuple(parameter.shape)
            )
        groups.append(shapes)
    return groups


def check_same(what: str, own: list[str], saved: list[str]) -> None:
    lacking, surplus = sorted(set(own) - set(saved)), sorted(set(saved) - set(own))
    faults = [f"lacks {lacking}"] * bool(lacking) + [f"also has {surplus}"] * bool(surplus)
    if faults:
        raise CheckpointError(
            f"of the {what}, the checkpoint {' and '.join(faults)}; strict=False loads those in common"
        )


def _check_shape(name: str, own: tuple[int, ...] | None, saved: tuple[int, ...] | None) -> None:
    if own is not None and own != saved:
        raise CheckpointError(f"{name} has shape {own}, but was saved with shape {saved}")


def _check_groups(kind: str, own: int, saved: int) -> None:
    if own != saved:
        raise CheckpointError(f"{kind} has {own} parameter groups, but was saved with {saved}")
