"""Names the stages of a step for `torch.profiler`."""

import contextlib
from typing import Any

import torch

_UNWATCHED = contextlib.nullcontext()


def stage(name: str) -> contextlib.AbstractContextManager[Any]:
    """Costs next to nothing while no profiler runs."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"hashbag.{name}")
    return _UNWATCHED
