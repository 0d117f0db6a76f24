"""`hashbag.serve`: a memory rank's loop over the trainers' headers."""

from collections.abc import Iterable

import torch

from hashbag import _engine
from hashbag.optim.base import TableOptimizer
from hashbag.ranks.headers import Header, Op, disagree, explain
from hashbag.ranks.link import LostContactError
from hashbag.ranks.member import Member
from hashbag.tables.collection import groups_in, world_of
from hashbag.tables.stages import stage


def serve(
    model: torch.nn.Module,
    optimizers: torch.optim.Optimizer | Iterable[torch.optim.Optimizer] = (),
    *,
    dependency_free_prefetch: bool = True,
    fine_grained_updates: bool = True,
) -> None:
    """Pools and updates this memory rank's rows until the trainers exit.

    `optimizers` say which algorithms may train each table; their hyperparameters come from the trainers. The
    two switches are the halves of the near-memory schedule, and change no result.
    """
    world = world_of(groups_in(model))
    if world is None or world.job.is_trainer:
        raise RuntimeError("only the last `memory_ranks` ranks of hashbag.distribute call serve")
    shards, member = world.shards, world.member
    if shards.served is not None:
        raise RuntimeError("this model has been served already")
    numbers = {spec.name: number for number, spec in enumerate(shards.specs)}
    served: dict[int, set[str]] = {}
    for optimizer in [optimizers] if isinstance(optimizers, torch.optim.Optimizer) else optimizers:
        if isinstance(optimizer, TableOptimizer):
            for group in optimizer.param_groups:
                served.setdefault(numbers.get(group["table"], -1), set()).add(optimizer._algorithm.name)
    shards.served = served
    member.owner = _engine.Owner(shards.store, shards.ranks, (dependency_free_prefetch, fine_grained_updates))
    try:
        follow(member)
    except LostContactError:
        if not world.job.trainers_have_exited():
            raise


def follow(member: Member) -> None:
    """Takes part in the trainers' operations until they dismiss this rank. Their mistakes do not end it."""
    while True:
        headers = _next_headers(member)
        if disagree(headers):
            explain(member.link, None)
            continue
        match headers[0].op:
            case Op.LOOKUP:
                member.lookup(headers)
            case Op.STEP if any(header.gradient for header in headers):
                member.step(headers)
            case Op.NORM:
                member.squared_norm(headers)
            case Op.CALL:
                member.call()
            case Op.DISMISS:
                return


def _next_headers(member: Member) -> list[Header]:
    """The time until they come is the schedule's idle time."""
    transfer, received = member.start_headers([Header(Op.LISTEN)] * member.link.size)
    with stage("idle_work"):
        while member.still_arriving() and member.owner.catch_up():
            pass
        member.drain()
        while not transfer.done() and member.owner.work():
            pass
    transfer.wait()
    return member.trainers_headers(received)
