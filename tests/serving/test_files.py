"""The serving file's format, its atomic export, and its refusal when damaged."""

import contextlib
import errno
import math
import os
import resource
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import hashbag as hb
from tests.serving.models import (
    DTYPES,
    ERRORS,
    STORED,
    Model,
    checksum,
    features,
    fill,
    read_row,
    reseal,
    swap_in,
)
from tests.support import assert_same, one_table

VERSION_1 = Path(__file__).parent / "version-1"


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_version_1_file_opens_for_good(dtype):
    served = swap_in(Model(filled=False), hb.open(VERSION_1 / f"{dtype}.hb"))
    assert_same(served(features()), Model()(features()), 3 * ERRORS[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_documented_format_is_enough_to_read_a_file(tmp_path, dtype):
    model = Model()
    fill(model.bags, "user", torch.arange(100, 70_000))
    hb.export(tmp_path / "f", model, dtype)
    data, bags = (tmp_path / "f").read_bytes(), hb.open(tmp_path / "f")["bags"]
    asked = [*STORED.tolist(), *range(-5, 75_000, 1001)]
    for table, name in enumerate(["user", "bucket", "empty"]):
        rows = np.stack([read_row(data, table, row_id) for row_id in asked])
        assert_same(bags.table(name).read(asked), torch.from_numpy(rows), 2e-7)
    (directory,) = struct.unpack_from("<Q", data, 24)
    last, stated = struct.unpack_from("<QQ", data, directory + 3 * 64)
    assert checksum(data, last, directory) == stated
    assert reseal(bytearray(data)) == data


def flipped(at):
    def change(data):
        data[at] ^= 4
        return data

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"id,vector\n", "not a hashbag serving file"),
        (lambda data: b"PAR1" + data, "Parquet file"),
        (lambda data: data[:30], "cut short"),
        (lambda data: data[:-64], "cut short"),
        (lambda data: data + b"\n", "too long"),
        (flipped(20), "header is damaged"),
        (flipped(-70), "directory is damaged"),
        (lambda data: reseal(flipped(8)(data)), "has version 5"),
        (lambda data: reseal(data.replace(b"user", b"us\xffr")), "not UTF-8"),
        (lambda data: reseal(data.replace(b"user\0a\0b", b"user\0\xff\0\xff")), "listed twice"),
    ],
)
@pytest.mark.parametrize("verify", [True, False])
def test_a_damaged_file_is_refused_by_name(tmp_path, change, message, verify):
    (tmp_path / "bad.hb").write_bytes(change(bytearray((VERSION_1 / "int8.hb").read_bytes())))
    with pytest.raises(hb.ServingFileError, match=rf"bad\.hb: .*{message}"):
        hb.open(tmp_path / "bad.hb", verify=verify)


def test_a_flipped_bit_in_a_row_is_found_unless_the_check_is_skipped(tmp_path):
    (tmp_path / "f").write_bytes(flipped(200)(bytearray((VERSION_1 / "int8.hb").read_bytes())))
    with pytest.raises(hb.ServingFileError, match='table "user" is damaged'):
        hb.open(tmp_path / "f")
    assert len(hb.open(tmp_path / "f", verify=False)["bags"].table("user")) == len(STORED)


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(hb.ServingFileError, match="pipe or a device"):
        hb.open(tmp_path / "pipe")
    with pytest.raises(ValueError, match="device or a pipe"):
        hb.export(tmp_path / "pipe", one_table())
    with pytest.raises(hb.ServingFileError, match="a folder"):
        hb.open(tmp_path)
    with pytest.raises(IsADirectoryError):
        hb.export(tmp_path, one_table())
    with pytest.raises(FileNotFoundError, match="missing"):
        hb.open(tmp_path / "missing")


def test_a_file_that_is_being_served_can_be_exported_over(tmp_path):
    path, tables = tmp_path / "new" / "folder" / "f", fill(one_table(), "a")
    hb.export(path, tables)
    served, before = hb.open(path)[""].table("a"), tables.table("a").read(STORED)
    tables.table("a").erase(STORED)
    hb.export(str(path), tables)
    assert_same(served.read(STORED), before)
    assert len(hb.open(path)[""].table("a")) == 0


def test_a_copied_file_may_be_overwritten_in_place(tmp_path):
    tables = fill(one_table(), "a")
    hb.export(tmp_path / "f", tables)
    served = hb.open(tmp_path / "f", copy=True)[""]
    (tmp_path / "f").write_bytes(b"")
    assert_same(served.table("a").read(STORED), tables.table("a").read(STORED))


@contextlib.contextmanager
def leaving_alone(path):
    path.write_bytes(b"the last export")
    yield
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"the last export"


@pytest.mark.parametrize("name", ["f.hb", "f.parquet"])
@pytest.mark.parametrize("room", [0, 3_000_000])
def test_a_write_that_the_system_refuses_leaves_the_old_file(tmp_path, name, room):
    tables = fill(one_table(64), "a", torch.arange(20_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with leaving_alone(tmp_path / name):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
                hb.export(tmp_path / name, tables)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((dtype, value) for dtype in DTYPES[1:] for value in (math.nan, -math.inf)),
        ("fp16", 65520.0),
        ("int8", 3.4e38),
    ],
)
def test_a_value_that_the_format_cannot_hold_is_named(tmp_path, dtype, value):
    tables = fill(one_table(3), "a")
    tables.table("a").write([41], [[0.5, value, -value if math.isfinite(value) else 0]])
    message = rf'table "a": the row of id 41 .* {dtype} cannot hold'
    with leaving_alone(tmp_path / "f"), pytest.raises(ValueError, match=message):
        hb.export(tmp_path / "f", tables, dtype)


def test_fp32_keeps_values_that_are_not_finite(tmp_path):
    tables = one_table(2)
    tables.table("a").write([1, 2], [[math.nan, math.inf], [1, 2]])
    hb.export(tmp_path / "f", tables)
    assert str(hb.open(tmp_path / "f")[""].table("a").read([1, 2, 3]).tolist()) == str(
        [[math.nan, math.inf], [1.0, 2.0], [0.0, 0.0]]
    )


@pytest.mark.parametrize(
    ("name", "model", "dtype", "message"),
    [
        ("f", one_table(), "int2", "dtype must be one of"),
        ("f.parquet", one_table(), "int8", "Parquet file holds"),
        ("f", torch.nn.Linear(1, 1), "fp32", "no hashbag tables"),
        ("f", one_table(name="n" * 2000), "fp32", "at most 1024 bytes"),
        ("f", torch.nn.ModuleList([one_table(), one_table()]), "fp32", 'are named "a"'),
    ],
)
def test_a_bad_request_is_refused_by_name(tmp_path, name, model, dtype, message):
    with leaving_alone(tmp_path / name), pytest.raises(ValueError, match=message):
        hb.export(tmp_path / name, model, dtype)
