"""Moves the rows of the tables that follow their model."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from hashbag import _engine
from hashbag.devices.accelerator import Accelerator
from hashbag.devices.lanes import ExchangeLane
from hashbag.tables.config import TableSpec

if TYPE_CHECKING:
    from hashbag.tables.group import TableGroup


def move(
    group: "TableGroup", target: Accelerator | None, move_sentinel: Callable[[], torch.nn.Parameter]
) -> None:
    """Takes a collection to where its model goes, or raises with nothing changed."""
    check_placements(group.specs, target)
    if "store" in vars(group):
        group.start_afresh()
        if group.store.has_gradient():
            raise RuntimeError(
                "tables cannot move while they hold a gradient; call step() or zero_grad() first"
            )
        (move_shards if group.world else _move_local)(group, group.accelerator, target)
    group.accelerator = target
    group.sentinel.hook.remove()
    group.watch(move_sentinel())
    for optimizer in group.optimizers:
        optimizer.follow_tables()


def move_shards(group: "TableGroup", source: Accelerator | None, target: Accelerator | None) -> None:
    store = group.store
    store.world.member.owner.settle(True)
    move_rows(store.world.shards.store, group.specs, store.tables[0], source, target)
    group.lanes = [ExchangeLane(target, list(range(len(group.specs))), store)] if target else []


def _move_local(group: "TableGroup", source: Accelerator | None, target: Accelerator | None) -> None:
    native = group.native
    if source:
        for optimizer in group.optimizers:
            optimizer.count_replays()
        group.store.close()
    try:
        move_rows(native, group.specs, 0, source, target)
        group.accelerator = target
    finally:
        group.store = group.placed(native)


def check_placements(specs: Sequence[TableSpec], accelerator: Accelerator | None) -> None:
    for spec in specs:
        if spec.placement == "device" and accelerator and accelerator.why_no_kernels:
            raise ValueError(
                f'table "{spec.name}" has placement="device", but cannot lie on {accelerator.device}: '
                f'{accelerator.why_no_kernels}. With placement="host" or none it trains in host memory'
            )


def move_rows(
    store: _engine.Store,
    specs: Sequence[TableSpec],
    first: int,
    source: Accelerator | None,
    target: Accelerator | None,
) -> None:
    """`specs` are those of the store's tables from `first` on. All move, with the cache, or none does."""
    old, new = (accelerator.kernels if accelerator else None for accelerator in (source, target))
    if old is new:
        return
    for accelerator in (source, target):
        if accelerator and accelerator.kernels:
            accelerator.follow_stream()
    moved = []
    try:
        for table, spec in enumerate(specs, first):
            if spec.placement in (None, "device"):
                store.move(table, new)
                moved.append(table)
        store.move_cache(new)
    except BaseException:
        for table in moved:
            store.move(table, old)
        raise
