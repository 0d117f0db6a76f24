"""Moves the rows of the tables that follow their model."""

from collections.abc import Sequence

from hashbag import _engine
from hashbag.devices.accelerator import Accelerator
from hashbag.tables.config import TableSpec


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
