"""Vectors go to Parquet, and come from files as other tools write them."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import hashbag as hb
from hashbag.serving import team
from tests.serving.models import STORED, Model, fill, rows_of
from tests.support import assert_same, one_table, snapshot, two_tables

VECTORS = [[1.0, 2.0, 3.0, 4.0], [0.5, 0.0, -1.0, 8.0]]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(team, "CHUNK_VALUES", 64)


@pytest.fixture
def file(tmp_path):
    def file(**columns):
        pq.write_table(pa.table(columns), tmp_path / "vectors.parquet")
        return tmp_path / "vectors.parquet"

    return file


def test_an_export_is_plain_parquet_and_loads_back(tmp_path):
    path, model, fresh = tmp_path / "v.PARQUET", Model(), Model(filled=False)
    hb.export(path, model)
    expected = [
        {"table": name, "id": row_id, "vector": vector}
        for name, row_ids, dim in [
            ("user", STORED, 5),
            ("bucket", torch.arange(7), 16),
            ("wörter", STORED, 4),
        ]
        for row_id, vector in zip(row_ids.tolist(), rows_of(row_ids, dim).tolist(), strict=True)
    ]
    assert pq.read_table(path).to_pylist() == expected
    assert hb.load_vectors(path, fresh) == {"user": len(STORED), "bucket": 7, "wörter": len(STORED)}
    assert_same(fresh.state_dict(), model.state_dict())


def test_an_export_of_no_rows_loads_nothing(tmp_path):
    hb.export(tmp_path / "v.parquet", one_table())
    assert hb.load_vectors(tmp_path / "v.parquet", one_table()) == {}


@pytest.mark.parametrize(
    "columns",
    [
        {"id": [7, -1], "vector": VECTORS},
        {"ID": pa.array([7, -1], pa.int32()), " Vector": pa.array(VECTORS, pa.list_(pa.float32(), 4))},
        {
            "id": pa.array([7, 2**64 - 1], pa.uint64()),
            "vector": pa.array(VECTORS, pa.large_list(pa.float64())),
        },
        {"vector": list(np.array(VECTORS, np.float16)), "note": ["x", None], "id": [7, -1]},
        {"Table": pa.array(["a", "a"]).dictionary_encode(), "id": [7, -1], "vector": VECTORS},
        {"table": pa.array(["a", "a"], pa.large_string()), "id": [7, -1], "vector": VECTORS},
        {"id": [7, -1], "vector": pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(VECTORS))},
    ],
)
def test_a_users_file_adds_to_the_table(file, columns):
    tables = one_table()
    tables.table("a").write([5, 7], torch.ones(2, 4))
    assert hb.load_vectors(file(**columns), tables) == {"a": 2}
    assert tables.table("a").read([7, -1, 5]).tolist() == [*VECTORS, [1.0] * 4]


def test_naming_a_table_loads_only_that_one(file):
    tables = two_tables()
    path = file(table=["other", "b", "a", "b"], id=[1, 2, 3, 4], vector=[[], [1, 2, 3], [1] * 4, [4, 5, 6]])
    assert hb.load_vectors(path, tables, "b") == {"b": 2}
    assert tables.table("b").read([2, 4]).tolist() == [[1, 2, 3], [4, 5, 6]]
    assert len(tables.table("a")) == 0
    assert hb.load_vectors(file(id=[1, 2], vector=VECTORS), tables, table="a") == {"a": 2}


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"table": "c"}, 'table "c", but the model has only'),
        ({"table": None}, 'column "table" has an empty cell'),
        ({"id": None}, 'column "id" has an empty cell'),
        ({"id": 0}, 'several for id 0 of table "a"'),
        ({"id": 0.5}, "must hold integers"),
        ({"vector": None}, 'id 99 for table "a" has 0 values, not 4'),
        ({"vector": [1.0] * 5}, "has 5 values, not 4"),
        ({"vector": [1.0, None, 1.0, 1.0]}, "id 99 .* value None"),
        ({"vector": [1.0, 1.0, 1.0, math.nan]}, "id 99 .* value nan"),
        ({"vector": [1e39] * 4}, "no finite fp32"),
        ({"table": "b", "vector": [1e5] * 3}, "no finite fp16"),
    ],
)
def test_a_fault_in_the_last_row_is_named_before_anything_changes(file, last, message):
    tables = fill(two_tables(dtype=torch.float16), "a")
    before = snapshot(tables)
    rows = [{"table": "a", "id": n, "vector": VECTORS[0]} for n in range(100)]
    rows[-1] |= last
    with pytest.raises(ValueError, match=rf"vectors\.parquet: .*{message}"):
        hb.load_vectors(file(**{name: [row[name] for row in rows] for name in rows[0]}), tables)
    assert_same(snapshot(tables), before)


@pytest.mark.parametrize(
    ("columns", "table", "message"),
    [
        ({"id": [1, 2], "vector": VECTORS}, None, 'no column "table", so pass table='),
        ({"id": [1, 2], "vector": VECTORS}, "c", "no trainable table 'c'"),
        ({"id": [1, 2], "embedding": VECTORS}, "a", "needs one column \"vector\", but has .*'embedding'"),
        ({"id": [1, 2], "Id": [3, 4], "vector": VECTORS}, "a", 'needs one column "id"'),
        ({"id": ["1", "2"], "vector": VECTORS}, "a", "must hold integers, but holds string"),
        ({"id": [1], "vector": ["[1, 2, 3, 4]"]}, "a", "must hold lists of numbers"),
        ({"table": ["a", "a"], "id": [1, 2], "vector": VECTORS}, "b", 'none for table "b"'),
        ({"id": [1, -4], "vector": [[1, 2, 3]] * 2}, "b", 'several for row 1 of hash_size table "b"'),
    ],
)
def test_a_file_that_does_not_fit_the_model_is_refused_by_name(file, columns, table, message):
    with pytest.raises(ValueError, match=message):
        hb.load_vectors(file(**columns), two_tables(hash_size=5), table)


def test_vectors_that_would_overfill_a_table_change_nothing(file):
    tables = fill(one_table(max_rows=30), "a")
    with pytest.raises(hb.TableFullError, match=r"would have 31 rows, but has max_rows=30"):
        hb.load_vectors(file(id=range(11), vector=VECTORS[:1] * 11), tables)
    assert_same(tables.table("a").ids(), STORED)
    assert hb.load_vectors(file(id=range(10), vector=VECTORS[:1] * 10), tables) == {"a": 10}


def test_a_damaged_export_is_refused(tmp_path):
    path = tmp_path / "v.parquet"
    hb.export(path, fill(one_table(), "a"))
    sound = path.read_bytes()
    vector = rows_of(STORED, 4)[-1].numpy().tobytes()
    for damaged in (b"", b"id,vector\n", sound[:-9], sound.replace(vector, bytes(len(vector)))):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged, or is not a Parquet file"):
            hb.load_vectors(path, tables := one_table())
        assert len(tables.table("a")) == 0
    with pytest.raises(FileNotFoundError):
        hb.load_vectors(tmp_path / "missing.parquet", one_table())
