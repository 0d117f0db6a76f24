"""All trainers export a sharded model, and load vectors into it, together."""

import contextlib
import math
import tempfile
from pathlib import Path

import pytest
import torch

import hashbag as hb
from tests.ranks.job import Job, on
from tests.serving.models import fill, rows_of
from tests.support import assert_same

JOBS = (Job(2), Job(3, 1))
STORED = torch.arange(-70_000, 70_000)  # more than one chunk


@contextlib.contextmanager
def shared_folder(job):
    with tempfile.TemporaryDirectory() as own:
        yield Path(job.gather(own)[0])
        job.gather(None)


@on(*JOBS)
def test_an_export_holds_the_rows_of_all_shards(job):
    tables, _ = job.start(job.tables())
    fill(tables, "item", STORED)
    dim = tables.table("item").stats()["dim"]
    with shared_folder(job) as folder:
        hb.export(folder / "f.hb", tables)
        frozen = hb.open(folder / "f.hb")[""]
        assert_same(frozen.table("item").read(STORED), rows_of(STORED, dim))
        assert_same(frozen.table("bucket").read(range(7)), tables.table("bucket").read(range(7)))

        hb.export(folder / "f.parquet", tables)
        tables.table("item").erase(STORED)
        assert hb.load_vectors(folder / "f.parquet", tables) == {"item": len(STORED), "bucket": 7}
        assert_same(tables.table("item").read(STORED), rows_of(STORED, dim))


@on(*JOBS)
def test_the_first_trainers_error_raises_on_all_and_the_model_lives_on(job):
    tables, _ = job.start(job.tables())
    table = tables.table("item")
    table.write([5], torch.full((1, table.stats()["dim"]), math.nan))
    with shared_folder(job) as folder:
        with pytest.raises(ValueError, match="the row of id 5"):
            hb.export(folder / "f.hb", tables, "int8")
        with pytest.raises(IsADirectoryError):
            hb.export(folder, tables)
        with pytest.raises(FileNotFoundError):
            hb.load_vectors(folder / "missing.parquet", tables)
        assert job.gather(list(folder.iterdir()))[0] == []
    assert table.ids().tolist() == [5]
