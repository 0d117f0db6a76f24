"""Long work on one rank, which the others ask after. No collective then waits as long as the work takes."""

import json
import threading
from collections.abc import Callable
from typing import Any

import torch

from hashbag.checkpoint.errors import CheckpointError, NoCheckpointError
from hashbag.checkpoint.schema import fields_of
from hashbag.ranks.headers import flatten, rebuild

_OURS = {kind.__name__: kind for kind in (CheckpointError, NoCheckpointError)}


class Errand:
    """Runs `task`, whose result is plain data and dataclasses, on a thread."""

    NOTHING = json.dumps({"result": None})
    """The outcome of a rank that has no errand."""

    def __init__(self, task: Callable[[], Any]) -> None:
        self._outcome: str | None = None
        self._thread = threading.Thread(target=self._run, args=(task,), name="hashbag-errand")
        self._thread.start()

    def wait(self, seconds: float | None = None) -> str | None:
        """What `result_of` takes, or None if it is still at work."""
        self._thread.join(seconds)
        return self._outcome

    def _run(self, task: Callable[[], Any]) -> None:
        torch.get_num_threads()  # gives this thread the process's setting
        try:
            self._outcome = json.dumps({"result": task()}, default=fields_of)
        except Exception as error:
            name = type(error).__name__
            flat = [name, str(error)] if name in _OURS else flatten(error)
            self._outcome = json.dumps({"error": flat, "errno": getattr(error, "errno", None)})


def result_of(outcome: str, rank: int) -> Any:
    """Raises what the errand of `rank` raised."""
    report = json.loads(outcome)
    if "result" in report:
        return report["result"]
    name, message = report["error"]
    if name in _OURS:
        raise _OURS[name](f"on rank {rank}: {message}")
    if report["errno"] is not None:
        raise OSError(report["errno"], f"on rank {rank}: {message}")
    raise rebuild(report["error"], rank)
