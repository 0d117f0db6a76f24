"""Turns what can go wrong in a run into one message and an exit status."""

import re

import torch

from hashbag import TableFullError
from hashbag.data.samples import DataError

# How hashbag.prefetch raises one trainer's DataError on the others.
_RELAYED = re.compile(rf"(on rank \d+: ){DataError.__name__}: (.*)", re.DOTALL)


class Failure(Exception):
    """Ends the command. Unless `status` says otherwise, the cause is a mistake of the user's."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


def explain(error: BaseException) -> Failure | None:
    """Gives None for an error that nothing but its traceback explains."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, DataError):
        return Failure(str(error))
    if isinstance(error, TableFullError):
        return Failure(f"{str(error).partition('. Raise')[0]}; raise --max-rows, or pass --evict")
    if isinstance(error, ValueError) and "cache_bytes is" in str(error):
        return Failure(f"{error}; raise --cache-bytes, or lower --batch-size")
    if isinstance(error, ValueError) and (relayed := _RELAYED.fullmatch(str(error))):
        return Failure("".join(relayed.groups()))
    # Torch has no exception type of its own for running out of host memory.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    ):
        return Failure("out of memory; lower --dim or --batch-size", status=1)
    return None
