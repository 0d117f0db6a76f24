"""Reads and writes the rows of sharded tables, and optimizers' state for them, by id."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hashbag.ranks.world import World
from hashbag.tables.arrays import from_dlpack, integers


def by_owner(world: World, table: int, ids: Tensor) -> tuple[Tensor, ...]:
    """For each rank, the positions of the ids that it owns."""
    positions, counts = world.shards.store.sort_by_owner(table, integers(ids, "ids"), world.job.size)
    return tuple(from_dlpack(positions).split(counts))


def all_ids(world: World, table: int) -> Tensor:
    return torch.cat(world.call("ids", table=table)).sort().values


def fetch(world: World, of_table: int, ids: Tensor, method: str, **common: Any) -> Tensor:
    """The rows that a method of Shards gives for `ids`."""
    parts = by_owner(world, of_table, ids)
    answers = world.call(method, [ids[part] for part in parts], **common)
    rows = answers[0].new_empty(len(ids), answers[0].shape[1])
    for part, answer in zip(parts, answers, strict=True):
        rows.index_copy_(0, part, answer)
    return rows  # type: ignore[no-any-return]


def write(world: World, table: int, ids: Tensor, rows: Tensor, first_wins: bool = False) -> None:
    """Of duplicates among the trainers the last one's wins, unless `first_wins`."""
    with world.checking():
        check_shape(world, table, ids, rows)
    check_room(world, table, ids)
    parts = by_owner(world, table, ids)
    world.call("write", [[ids[part], rows[part]] for part in parts], table=table, first_wins=first_wins)


def erase(world: World, table: int, ids: Tensor) -> None:
    world.call("erase", [ids[part] for part in by_owner(world, table, ids)], table=table)


def check_shape(world: World, table: int, ids: Tensor, rows: Tensor) -> None:
    spec = world.shards.specs[table]
    if rows.shape != (len(ids), spec.dim):
        raise ValueError(
            f'table "{spec.name}": {len(ids)} ids need rows of shape {(len(ids), spec.dim)}, '
            f"but got {tuple(rows.shape)}"
        )


def check_room(world: World, table: int, ids: Tensor) -> None:
    """Raises on all trainers if their ids would take the table past `max_rows`."""
    if world.shards.specs[table].row_limit:
        counts = world.call("rows_with", [ids[part] for part in by_owner(world, table, ids)], table=table)
        world.shards.store.check_rows(table, sum(counts))


def scatter(
    world: World,
    of_tables: Sequence[int],
    contents: Sequence[tuple[Tensor, Tensor]],
    method: str,
    **common: Any,
) -> None:
    """Gives each owner its share of `contents`, which every trainer has whole. A trainer supplies itself."""
    job = world.job
    parts = [by_owner(world, table, ids) for table, (ids, _) in zip(of_tables, contents, strict=True)]
    own = [
        [[ids[part[rank]], rows[part[rank]]] for (ids, rows), part in zip(contents, parts, strict=True)]
        if rank % job.trainers == job.rank
        else None
        for rank in range(job.size)
    ]
    sums = [
        (len(ids), int(ids.sum()), int(rows.view(torch.int32).sum(dtype=torch.int32)))
        for ids, rows in contents
    ]
    world.call(method, own, about=f", whose row counts and checksums are {sums}", **common)
