"""Malformed batches and configurations are refused by name, before anything changes."""

import pytest
import torch

import hashbag as hb
from tests.support import INT64_MAX, assert_same, backward, batch, ids, one_table, snapshot, two_tables

GOOD = {"keys": ["a", "b"], "values": ids(1, 2, 3, 4), "lengths": ids(1, 1, 1, 1)}


def offsets(*values):
    return {"lengths": None, "offsets": ids(*values)}


MALFORMED = {
    "a negative length": ({"lengths": ids(1, 1, 3, -1)}, ValueError, '"b"'),
    "a negative length in the first key": ({"lengths": ids(-1, 3, 1, 1).int()}, ValueError, '"a"'),
    "too few lengths": ({"lengths": ids(1, 1, 2)}, ValueError, '"b"'),
    "too few lengths for the stride": ({"stride": 3}, ValueError, '"b"'),
    "too many lengths for the stride": ({"stride": 1}, ValueError, "stride|lengths"),
    "lengths past the ids": ({"lengths": ids(1, 1, 1, 2)}, ValueError, '"b"'),
    "lengths short of the ids": ({"lengths": ids(1, 1, 1, 0)}, ValueError, '"b"'),
    "lengths that wrap at 32 bits": ({"lengths": ids(1, 1, 1, 2**32 + 1)}, ValueError, '"b"'),
    "lengths that wrap at 64 bits": ({"lengths": ids(3, 3, INT64_MAX, INT64_MAX)}, ValueError, '"[ab]"'),
    "no lengths at all": ({"lengths": ids()}, ValueError, "lengths"),
    "falling offsets": (offsets(0, 1, 2, 1, 4), ValueError, '"b"'),
    "offsets that start late": (offsets(1, 1, 2, 3, 4), ValueError, '"a"'),
    "offsets that start below zero": (offsets(-1, 0, 1, 2, 3), ValueError, '"a"'),
    "offsets past the ids": (offsets(0, 1, 2, 3, 5), ValueError, '"b"'),
    "offsets with no end": (offsets(0, 1, 2, 3), ValueError, '"b"'),
    "neither lengths nor offsets": ({"lengths": None}, ValueError, "lengths"),
    "a missing key": ({"keys": ["a", "c"]}, ValueError, '"b"'),
    "no keys": ({"keys": []}, ValueError, '"a"'),
    "a key given twice": ({"keys": ["a", "b", "b", "c"]}, ValueError, '"b"'),
    "a bad length in an unused key": (
        {"keys": ["c", "a", "b"], "lengths": ids(-1, 4, 1)},
        ValueError,
        '"c"',
    ),
    "ids in two dimensions": ({"values": ids(1, 2, 3, 4).view(4, 1)}, ValueError, "ids|values"),
    "float ids": ({"values": torch.ones(4)}, TypeError, "float32"),
    "bool ids": ({"values": torch.ones(4, dtype=torch.bool)}, TypeError, "bool"),
    "float lengths": ({"lengths": torch.ones(4)}, TypeError, "float32"),
    "ids in a list": ({"values": [1, 2, 3, 4]}, TypeError, "list"),
    "ids on another device": ({"values": ids(1, 2, 3, 4).to("meta")}, ValueError, "meta"),
}


@pytest.mark.parametrize("case", MALFORMED)
@pytest.mark.parametrize("method", ["forward", "unpooled"])
def test_a_malformed_batch_is_refused_and_training_goes_on(case, method):
    change, error, message = MALFORMED[case]
    states = []
    for disturbed in (False, True):
        tables = two_tables()
        sparse = hb.optim.Adam(tables, lr=0.1)
        backward(tables, hb.KeyedJaggedTensor(**GOOD))
        if disturbed:
            features = hb.KeyedJaggedTensor(**GOOD | change)
            with pytest.raises(error, match=message):
                getattr(tables, method)(features)
        backward(tables, batch(a=[[5]], b=[[3]]))
        sparse.step()
        states.append(snapshot(tables, sparse))
    assert_same(*states)


@pytest.mark.parametrize("training", [False, True])
def test_one_bad_length_in_a_large_batch_is_found(set_threads, training):
    set_threads(2)
    lengths = torch.ones(200_000, dtype=torch.int64)
    lengths[150_000:150_002] = ids(-1, 3)
    with pytest.raises(ValueError, match='"b"'):
        two_tables().train(training)(hb.KeyedJaggedTensor(["a", "b"], torch.arange(200_000), lengths=lengths))


@pytest.mark.parametrize("weights", [None, [1.0], [1.0, 1.0, 1.0], [[1.0, 1.0]]])
def test_a_weighted_collection_needs_one_weight_for_each_id(weights):
    with pytest.raises(ValueError, match="weights"):
        one_table(is_weighted=True)(batch(a=[[1, 2]], weights=weights))


@pytest.mark.parametrize("features", [None, torch.ones(2), {"a": ids(1)}])
def test_something_that_is_no_batch_is_refused(features):
    with pytest.raises(TypeError, match="KeyedJaggedTensor"):
        one_table()(features)


@pytest.mark.parametrize("too_many", ["ids", "bags"])
def test_a_batch_past_the_limit_is_refused_without_being_read(too_many):
    # Expanded tensors take no memory; a copy of one would take 16 GiB.
    huge = ids(0).expand(2**31)
    values, lengths = (huge, ids(2**31)) if too_many == "ids" else (ids(), huge)
    with pytest.raises(ValueError, match=r"2,?147,?483,?647|2\S+31"):
        one_table()(hb.KeyedJaggedTensor(["a"], values, lengths=lengths))


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("embedding_dim", 0, ValueError),
        ("embedding_dim", -1, ValueError),
        ("embedding_dim", 8193, ValueError),
        ("embedding_dim", 2**64 + 4, ValueError),
        ("embedding_dim", 4.0, TypeError),
        ("hash_size", 0, ValueError),
        ("hash_size", -1, ValueError),
        ("hash_size", 2**32 - 1, ValueError),
        ("hash_size", 10.5, TypeError),
        ("max_rows", 0, ValueError),
        ("max_rows", 2**32 - 1, ValueError),
        ("num_embeddings", -1, ValueError),
        ("pooling", "max", ValueError),
        ("feature_names", "item", TypeError),
        ("feature_names", ["x", "x"], ValueError),
        ("weight_init_min", float("nan"), ValueError),
        ("weight_init_max", -1.0, ValueError),
        ("init_fn", torch.nn.init.zeros_, ValueError),
        ("data_type", "INT8", ValueError),
    ],
)
def test_a_bad_field_is_refused_by_name(field, value, error):
    fields = {"name": "a", "embedding_dim": 4, field: value}
    with pytest.raises(error, match=field.replace("feature_names", "feature")):
        hb.EmbeddingBagCollection(tables=[hb.EmbeddingBagConfig(**fields)])


def test_the_largest_max_rows_is_accepted_and_takes_no_memory():
    stats = one_table(dim=8192, max_rows=2**32 - 2).table("a").stats()
    assert stats["weight_bytes"] + stats["index_bytes"] < 2**22


def test_a_hashed_table_cannot_have_fewer_rows_than_its_size():
    with pytest.raises(ValueError, match="max_rows"):
        one_table(hash_size=10, max_rows=5)


def test_two_tables_of_one_name_are_refused():
    configs = [hb.EmbeddingBagConfig(name="a", embedding_dim=4, feature_names=[key]) for key in "xy"]
    with pytest.raises(ValueError, match='"a"'):
        hb.EmbeddingBagCollection(tables=configs)


def test_a_device_with_no_kernels_is_refused():
    with pytest.raises(ValueError, match="xpu"):
        hb.EmbeddingBagCollection(tables=[hb.EmbeddingBagConfig(name="a", embedding_dim=4)], device="xpu")
