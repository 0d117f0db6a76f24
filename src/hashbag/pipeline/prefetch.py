"""`hashbag.prefetch`: hands out the batches in order, and keeps the trainers' loops of one length."""

import enum
import functools
import operator
import pickle
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar

import torch

from hashbag.pipeline.batches import can_be_emptied, emptied, map_leaves, moved
from hashbag.pipeline.stages import Ready, Stages
from hashbag.ranks.world import World
from hashbag.tables.collection import Collection, groups_in, world_of
from hashbag.tables.lookahead import Prepared

Batch = TypeVar("Batch")


class _Vote(enum.IntEnum):
    HAS_BATCH = 0
    RAN_OUT = 1
    NEVER_HAD_ONE = 2


def prefetch(
    model: torch.nn.Module,
    batches: Iterable[Batch],
    depth: int = 2,
    device: torch.device | str | int | None = None,
    *,
    uneven: Literal["pad", "stop"] = "pad",
) -> Iterator[Batch]:
    """Iterates `batches` while the next `depth` are loaded, copied to `device` and their lookups begun.

    The results are those of the plain loop. On several trainers, one that has run out gets batches of no
    samples until all have; with `uneven="stop"`, all end when the first does.
    """
    world = world_of(groups_in(model))
    if operator.index(depth) < 1:
        raise ValueError(f"depth must be at least 1, but is {depth}")
    if uneven not in ("pad", "stop"):
        raise ValueError(f'uneven must be "pad" or "stop", but is {uneven!r}')
    tables = {module._group: module for module in model.modules() if isinstance(module, Collection)}
    stages = Stages(tables.values(), batches, None if device is None else torch.device(device))
    iterator = _iterate(stages, world if world and world.job.trainers > 1 else None, depth, uneven)
    weakref.finalize(iterator, stages.close)  # also if it never starts, and before the interpreter ends
    return iterator


def _iterate(stages: Stages, world: World | None, depth: int, uneven: str) -> Iterator[Any]:
    planners = stages.planners
    for index, planner in enumerate(planners):
        planner.lookahead.upcoming = functools.partial(_upcoming, stages, index)
        planner.group.lookaheads.append(planner.lookahead)
    try:
        for _ in range(depth):
            stages.request()
        shape: list[Any] = []
        while True:
            stages.request()
            ready = stages.take() if world is None else _take_together(stages, world, shape, uneven)
            if ready is None:
                return
            for planner, prepared in zip(planners, ready.prepared, strict=True):
                planner.lookahead.current = prepared
            yield ready.batch
            for planner in planners:
                planner.learn()
    finally:
        for planner in planners:
            planner.group.lookaheads.remove(planner.lookahead)
            planner.lookahead.current = []
        stages.close()


def _upcoming(stages: Stages, index: int) -> list[Prepared]:
    ready = stages.peek()
    return ready.prepared[index] if ready else []


def _take_together(stages: Stages, world: World, shape: list[Any], uneven: str) -> Ready | None:
    """`shape` gets an empty batch to pad with."""
    with world.checking():
        ready = stages.take()
        if ready and not shape and uneven == "pad":
            shape.append(map_leaves(emptied, ready.batch))
    own = _Vote.HAS_BATCH if ready else _Vote.RAN_OUT if shape else _Vote.NEVER_HAD_ONE
    votes = world.vote(f"prefetch with uneven={uneven!r}, between two batches", own)
    if _Vote.HAS_BATCH not in votes or (uneven == "stop" and any(votes)):
        return None
    if _Vote.NEVER_HAD_ONE in votes:
        lent = _borrow_shape(world, shape if world.job.rank == votes.index(_Vote.HAS_BATCH) else [])
        shape[:] = shape or [stages.on_device(lent)]
    if any(votes) and not can_be_emptied(shape[0]):  # so on every trainer, whose batches are alike
        raise TypeError(
            f"a trainer has run out of batches, but no empty one can be made of a {type(shape[0]).__name__}, "
            'in which hashbag.prefetch finds no tensor. Give it batches of tensors, or pass uneven="stop"'
        )
    return ready or Ready(map_leaves(emptied, shape[0]), [[] for _ in stages.planners])


def _borrow_shape(world: World, shape: list[Any]) -> Any:
    """An empty batch from the one trainer that gives its `shape`."""
    with world.checking():
        message = None
        if shape:
            try:
                empty = map_leaves(lambda leaf: moved(leaf, torch.device("cpu")), shape[0])
                message = torch.frombuffer(bytearray(pickle.dumps(empty)), dtype=torch.uint8)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise TypeError(
                    f"a rank has no batches at all, and an empty one cannot be pickled for it: {error}"
                ) from error
    answers = world.call("relay", [message if rank == 0 else None for rank in range(world.job.size)])
    return pickle.loads(answers[0].numpy().tobytes())
