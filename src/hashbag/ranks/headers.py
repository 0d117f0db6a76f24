"""The header that starts every operation, and the errors that all ranks raise when headers disagree."""

import builtins
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hashbag._engine import TableFullError
from hashbag.ranks.link import Link


class Op(enum.IntEnum):
    LISTEN = 0
    """A memory rank's, whatever the trainers do."""
    FAIL = 1
    LOOKUP = 2
    STEP = 3
    NORM = 4
    VOTE = 5
    CALL = 6
    DISMISS = 7


class Header(NamedTuple):
    op: int
    key: int = 0
    """A digest of all else that the trainers must agree on."""
    name: int = 0
    """The lookup's ticket, the optimizer's number, or the vote."""
    size: int = 0
    """Of the message for this receiver; -1 if none has one."""
    ahead: int = 0
    """The same for the request of a later lookup."""
    training: int = 0
    gradient: int = 0
    """A lookup may get one; a step has some."""


def disagree(headers: Sequence[Header]) -> bool:
    return any(header.op == Op.FAIL or header[:2] != headers[0][:2] for header in headers)


def explain(link: Link, doing: Callable[[], str] | Exception | None) -> Exception:
    """All ranks call this when headers disagree, with what they were doing or why they could not."""
    if isinstance(doing, Exception):
        link.swap([{"error": flatten(doing)}] * link.size)
        return doing
    reports = link.swap([{"doing": doing()} if doing else {}] * link.size)
    for rank, report in enumerate(reports):
        if "error" in report:
            return rebuild(report["error"], rank)
    other = next((rank for rank, report in enumerate(reports) if report and report != reports[0]), 1)
    return RuntimeError(
        f"all trainers must use the tables together, but rank 0 is in {reports[0]['doing']} and rank {other} "
        f"in {reports[other]['doing']}. Where ranks have different numbers of batches, use hashbag.prefetch"
    )


def flatten(error: Exception) -> list[str]:
    """The nearest type that every rank knows, and the message."""
    known = next(k for k in type(error).__mro__ if k is TableFullError or _is_plain_builtin(k))
    return [known.__name__, str(error) if known is type(error) else f"{type(error).__name__}: {error}"]


def rebuild(flat: Sequence[str], rank: int) -> Exception:
    kind: type[Exception] = (
        TableFullError if flat[0] == TableFullError.__name__ else getattr(builtins, flat[0])
    )
    return kind(f"on rank {rank}: {flat[1]}")


def _is_plain_builtin(kind: type) -> bool:
    """The others cannot be made from a message alone."""
    return kind.__module__ == "builtins" and not kind.__name__.startswith(("Unicode", "Base", "ExceptionG"))
