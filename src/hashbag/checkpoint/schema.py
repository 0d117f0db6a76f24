"""Makes dataclasses from JSON that cannot be trusted."""

import dataclasses
import functools
import reprlib
import types
import typing
from typing import Any, Literal, TypeVar

from hashbag.checkpoint.errors import CheckpointError

T = TypeVar("T")


def build(kind: type[T], data: Any, where: str = "") -> T:
    """Raises unless `data` has exactly the fields and types of `kind`."""
    built: T = _build(kind, data, where)
    return built


def fields_of(record: object) -> dict[str, Any]:
    """The `default` with which `json.dumps` writes dataclasses."""
    return vars(record)


def _build(kind: Any, data: Any, where: str) -> Any:
    if kind is Any or (type(data) is kind and (kind is not int or 0 <= data < 2**64)):
        return data
    origin, arguments, fields = _describe(kind)
    if origin in (types.UnionType, typing.Union):
        return None if data is None else _build(arguments[0], data, where)
    if origin is Literal and data in arguments:
        return data
    if origin is list and type(data) is list:
        return [_build(arguments[0], item, f"{where}[{at}]") for at, item in enumerate(data)]
    if fields and type(data) is dict:
        if odd := sorted(data.keys() ^ fields.keys()):
            fault = "lacks the field" if odd[0] in fields else "has the unknown field"
            raise CheckpointError(f"{where} {fault} {reprlib.repr(odd[0])}")
        return kind(**{name: _build(field, data[name], f"{where}.{name}") for name, field in fields.items()})
    raise CheckpointError(f"{where} cannot be {reprlib.repr(data)}")


@functools.cache
def _describe(kind: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    fields = typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else {}
    return typing.get_origin(kind), typing.get_args(kind), fields
