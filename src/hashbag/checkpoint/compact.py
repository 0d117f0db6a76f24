"""`hashbag.compact`."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hashbag.checkpoint import columns, manifest, streams
from hashbag.checkpoint.folder import Saving
from hashbag.checkpoint.records import Layer, Link, TableEntry

_IDS_AT_ONCE = 1 << 23
_ODD = np.uint64(0x9E3779B97F4A7C15)


def compact(path: str | os.PathLike[str]) -> None:
    """Merges the folder's chain into one full save, atomically and in bounded memory.

    A running job's next incremental save builds on the result.
    """
    folder = Path(path).absolute()
    manifest.read(folder)  # so that no folder is made where there is no checkpoint
    saving = Saving(folder)
    try:
        saving.begin()
        contents = manifest.read(folder)
        if len(contents.chain) == 1:
            return
        head = contents.chain[-1]
        with streams.Writer(folder, saving.prefix, 0) as writer:
            merged = [
                writer.rows(columns.of_rows(table.layout()), streams.copying(_latest_rows(folder, table)))
                if len(table.layers) > 1
                else table.layers[0].rows
                for table in contents.tables
            ]
        for table, rows in zip(contents.tables, merged, strict=True):
            if (count := sum(part.rows for part in rows)) != table.rows:
                raise table.miscounted(count)
            table.layers = [Layer(head.id, [], rows)]
        contents.chain = [Link(head.id, "full", head.time)]
        saving.commit(contents)
    finally:
        saving.end()


def _latest_rows(folder: Path, table: TableEntry) -> Iterator[dict[str, Tensor]]:
    """Goes from the newest layer back, and skips the ids that a newer one has decided.

    If those are too many to remember, each pass over the parts takes a share of the ids.
    """
    later = sum(part.rows for layer in table.layers[1:] for part in (*layer.erased, *layer.rows))
    passes = later // _IDS_AT_ONCE + 1
    for share in range(passes):
        decided = np.empty(0, np.int64)
        for layer in reversed(table.layers):
            found = [decided]
            for tensors in streams.read(folder, columns.of_layer(table, layer)):
                ids = tensors["erased" if "erased" in tensors else "ids"].numpy()
                places = np.flatnonzero((ids.view(np.uint64) * _ODD >> np.uint64(32)) % passes == share)
                places = places[~_among(ids[places], decided)]
                if layer is not table.layers[0]:
                    found.append(ids[places])
                if "ids" in tensors:
                    yield {name: column[torch.from_numpy(places)] for name, column in tensors.items()}
            if len(found) > 1:
                decided = np.concatenate(found)
                decided.sort()


def _among(ids: NDArray[np.int64], rising: NDArray[np.int64]) -> NDArray[np.bool_]:
    found = np.zeros(len(ids), np.bool_)
    if len(rising):
        order = ids.argsort()  # searches in order stay in the cache
        found[order] = rising.take(rising.searchsorted(ids[order]), mode="clip") == ids[order]
    return found
