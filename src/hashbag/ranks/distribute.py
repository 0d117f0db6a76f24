"""`hashbag.distribute` and `hashbag.dismiss`."""

import warnings
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hashbag import _engine
from hashbag.ranks import job as jobs
from hashbag.ranks import rows
from hashbag.ranks.dense import replicate
from hashbag.ranks.headers import flatten, rebuild
from hashbag.ranks.link import Traffic
from hashbag.ranks.serve import follow
from hashbag.ranks.shards import Shards
from hashbag.ranks.store import ShardedStore
from hashbag.ranks.world import World
from hashbag.tables.collection import groups_in, world_of
from hashbag.tables.group import TableGroup

Model = TypeVar("Model", bound=torch.nn.Module)

# Raise it with any change to what ranks send each other.
_PROTOCOL = 2


def distribute(
    model: Model,
    memory_ranks: int = 0,
    *,
    bucketing: str = "hash",
    exchange: str = "auto",
    **ddp_options: Any,
) -> Model:
    """Shards the model's tables by row and replicates the rest. All ranks call it; make optimizers after it.

    The model is changed in place, and returned. The last `memory_ranks` ranks hold the tables with
    `placement="remote"`, and go on to call `serve`. `bucketing` is "hash", "modulo" or "table", and
    `exchange` is "auto", "rows" or "pooled". Further options go to DistributedDataParallel.
    """
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group before hashbag.distribute")
    if (earlier := jobs.latest()) and earlier.dismiss:
        earlier.dismiss()
    groups = _checked_together(model, memory_ranks, bucketing, exchange)
    remote = any(spec.remote for group in groups for spec in group.specs)
    if remote and not memory_ranks:
        warnings.warn("there are no memory ranks, so the trainers hold the remote tables", stacklevel=2)
    elif memory_ranks and not remote:
        warnings.warn('no table has placement="remote", so the memory ranks hold nothing', stacklevel=2)

    job = jobs.join(memory_ranks)
    if job.size > 1:
        _shard(groups, job, _engine.Bucketing[bucketing.upper()], _engine.Exchange[exchange.upper()])
    replicated = job.is_trainer and job.trainers > 1
    sentinels: list[torch.Tensor] = [group.sentinel.parameter for group in groups]
    replicate(model, sentinels, job.dense_group if replicated else None, ddp_options)
    return model


def dismiss(model: torch.nn.Module) -> None:
    """Makes `serve` return before the trainers exit. They call it together, and the tables are lost."""
    if world := world_of(groups_in(model)):
        world.dismiss()


def _shard(
    groups: list[TableGroup], job: jobs.Job, bucketing: _engine.Bucketing, exchange: _engine.Exchange
) -> None:
    held = [
        group.export(t) if group.has_changed(t) else None for group in groups for t in range(len(group.specs))
    ]
    for group in groups:
        group.release_store()
    bulk = job.bulk(next(filter(None, (group.accelerator for group in groups)), None))
    world = World(job, Shards(job, groups, bucketing), exchange, bulk)
    first = 0
    for group in groups:
        group.use_store(ShardedStore(world, first, len(group.specs)))
        first += len(group.specs)

    _hand_over(world, held)


def _hand_over(world: World, held: list[tuple[torch.Tensor, torch.Tensor] | None]) -> None:
    """Moves the rows that the trainers' tables held to their owners. As in DDP, the lowest rank's count."""
    link = world.member.link
    by_rank = link.swap_rows([[contents is not None for contents in held]] * link.size)[: world.job.trainers]
    if not world.job.is_trainer:
        follow(world.member)
    else:
        for table, spec in enumerate(world.shards.specs):
            if any(holds[table] for holds in by_rank):
                nothing = torch.empty(0, dtype=torch.int64, device="cpu")
                contents = held[table] or (nothing, nothing.float().view(0, spec.dim))
                held[table] = None
                rows.write(world, table, *contents, first_wins=True)
        world.pause()
    link.traffic = Traffic()


def _checked_together(
    model: torch.nn.Module, memory_ranks: int, bucketing: str, exchange: str
) -> list[TableGroup]:
    """Raises on every rank if any one's arguments are unsound, or differ from another's."""
    reports: list[Any] = [None] * dist.get_world_size()
    try:
        groups = _checked(model, memory_ranks, bucketing, exchange)
    except (TypeError, ValueError, RuntimeError) as error:
        dist.all_gather_object(reports, flatten(error))
        raise
    options = {"memory_ranks": memory_ranks, "bucketing": bucketing, "exchange": exchange}
    dist.all_gather_object(reports, {"hashbag's protocol version": _PROTOCOL, **options, **_facts(groups)})
    for rank, report in enumerate(reports):
        if isinstance(report, list):
            raise rebuild(report, rank)
    for rank, report in enumerate(reports):
        for name, first in reports[0].items():
            if report[name] != first:
                raise ValueError(
                    f"the ranks differ in {name}: rank 0 has {first!r}, rank {rank} has {report[name]!r}"
                )
    return groups


def _checked(model: torch.nn.Module, memory_ranks: int, bucketing: str, exchange: str) -> list[TableGroup]:
    groups = groups_in(model)
    size = dist.get_world_size()
    if not isinstance(memory_ranks, int) or not 0 <= memory_ranks < size:
        raise ValueError(
            f"memory_ranks must be from 0 to {size - 1} with {size} ranks, but is {memory_ranks!r}"
        )
    for name, value, kind in (
        ("bucketing", bucketing, _engine.Bucketing),
        ("exchange", exchange, _engine.Exchange),
    ):
        if value not in (choices := [choice.name.lower() for choice in kind]):
            raise ValueError(f"{name} must be one of {choices}, but is {value!r}")
    if not groups:
        raise ValueError("the model has no hashbag tables")
    if any(group.world for group in groups):
        raise RuntimeError("the model has been distributed already")
    for group in groups if size > 1 else ():
        for table, spec in enumerate(group.specs):
            if spec.has_policy and group.has_changed(table) and group.native.steps(table):
                raise RuntimeError(
                    f'table "{spec.name}" would lose what admission and eviction know of it; '
                    "call hashbag.load after hashbag.distribute"
                )
    if any(group.optimizers for group in groups):
        raise RuntimeError("the tables have an optimizer already; make optimizers after hashbag.distribute")
    return groups


def _facts(groups: list[TableGroup]) -> dict[str, Any]:
    """The names of the tables come first, since the other keys follow from them."""
    facts: dict[str, Any] = {"their tables": [[spec.name for spec in group.specs] for group in groups]}
    for group in groups:
        for table, spec in enumerate(group.specs):
            fields = spec.by_public_name() | {"seed": group.seed_of(table)}
            fields["placement"] = (spec.placement or "host").partition(":")[0]  # each has its own folder
            del fields["reserve"]
            facts |= {f'{name} of table "{spec.name}"': v for name, v in fields.items()}
    return facts
