"""A process as one rank of a job that torch's launcher started: joining it, and failing with one voice.

A rank that fails leaves the cause in the job's store and exits. That closes its connections, which ends the
others wherever they wait. Each host's first rank, which may have a progress bar to close, then tells the
user the first cause.
"""

import json
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from hashbag.data.samples import DataError
from hashbag.trainer.failure import Failure, explain

LAUNCHER = "HASHBAG_LAUNCHER"
"""Set when `hashbag train` started the ranks and speaks for them: its process id, a colon, its folder."""

_WATCH_SECONDS = 0.2


class Noticeboard:
    """The first cause of failure in one attempt at a job."""

    def __init__(self, store: Any, attempt: str = "0") -> None:
        self._store = dist.PrefixStore(f"hashbag/{attempt}", store)  # type: ignore[attr-defined]

    def post(self, failure: Failure) -> None:
        self._store.compare_set("failure", "", json.dumps([str(failure), failure.status]))

    def read(self) -> Failure | None:
        return Failure(*json.loads(self._store.get("failure"))) if self._store.check(["failure"]) else None


class _Stopped(BaseException):
    """torchrun asked this rank to end, as it does as soon as another one has."""


@contextmanager
def joined(backend: Callable[[int, int], str] = lambda rank, size: "gloo") -> Iterator[tuple[int, int]]:
    """Gives `backend` and the caller the rank and the number of ranks. An error inside ends the process."""
    # Python's handler would not run while the rank waits in a collective.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    launcher = os.environ.get(LAUNCHER)
    if launcher:
        threading.Thread(target=_watch, args=[launcher], daemon=True).start()
    speaks = not launcher and os.environ["LOCAL_RANK"] == "0"
    board = None
    try:
        with _without_stdout():
            store, rank, size = next(rendezvous("env://"))
            board = Noticeboard(store, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
            dist.init_process_group(backend(rank, size), store=store, rank=rank, world_size=size)
            if speaks:
                signal.signal(signal.SIGTERM, _stop)
            # A rank that left while others were still connecting would leave them waiting.
            _barrier()
            yield rank, size
            _barrier()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            dist.destroy_process_group()
    except (Exception, _Stopped) as error:
        if launcher:
            _end_if_gone(launcher)
        if speaks:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        failure = _first_cause(error, board)
        if speaks:
            print(f"Error: {failure}", file=sys.stderr, flush=True)
        # An orderly exit would wait for collectives that the other ranks will never join.
        os._exit(failure.status)


def _barrier() -> None:
    """`dist.barrier` would go through NCCL where there is one, which memory ranks have not joined."""
    dist.all_reduce(torch.zeros(1, device="cpu"))


def _stop(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Stopped


def _first_cause(error: BaseException, board: Noticeboard | None) -> Failure:
    """Posts the error, unless it only follows from another rank's, and gives the first one posted."""
    rank = os.environ["RANK"]
    if isinstance(error, _Stopped):
        failure, is_a_cause = Failure(f"rank {rank} was stopped by SIGTERM", status=1), False
    elif _is_from_the_network(error):
        reason = str(error).partition("\n")[0]
        failure, is_a_cause = Failure(f"lost contact with another rank: {reason}", status=1), False
    elif isinstance(error, DataError) and os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
        # Each host has its own copy of the files.
        failure, is_a_cause = Failure(f"on rank {rank}: {error}"), True
    else:
        trace = "".join(traceback.format_exception(error)).rstrip()
        failure, is_a_cause = explain(error) or Failure(f"rank {rank} failed:\n{trace}", status=1), True
    if board:
        # The store is gone if its host is.
        with suppress(RuntimeError):
            if is_a_cause:
                board.post(failure)
            return board.read() or failure
    return failure


def _is_from_the_network(error: BaseException | None) -> bool:
    if error is None:
        return False
    # Gloo raises plain RuntimeErrors, which name its source files.
    from_gloo = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    return from_gloo or isinstance(error, dist.DistError) or _is_from_the_network(error.__cause__)


def _watch(launcher: str) -> None:
    while True:
        _end_if_gone(launcher)
        time.sleep(_WATCH_SECONDS)


def _end_if_gone(launcher: str) -> None:
    """A launcher that is killed outright can neither stop its ranks nor remove their temporary files."""
    pid, folder = launcher.split(":", 1)
    if os.getppid() != int(pid):
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)


@contextmanager
def _without_stdout() -> Iterator[None]:
    """Some versions of gloo announce every new group on standard output, which belongs to the result."""
    kept = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
