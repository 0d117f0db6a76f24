"""Moving from TorchRec: its configs, batches, state and models, against its own results."""

import pytest
import torch

import hashbag as hb
from tests.support import assert_close, assert_same, ids, one_table, randn, random_batch

torchrec = pytest.importorskip("torchrec")
dlrm = pytest.importorskip("torchrec.models.dlrm")

KEYS = ["both", "extra", "y", "x"]


def their_batch(seed, keys=KEYS, weighted=False):
    features = random_batch(seed, keys)
    weights = randn(len(features.values()), seed=seed) if weighted else None
    return torchrec.KeyedJaggedTensor(keys, features.values(), weights, features.lengths().int())


def bag_configs(pooling=torchrec.PoolingType.SUM):
    return [
        torchrec.EmbeddingBagConfig(30, 8, "first", feature_names=["x", "both"], pooling=pooling),
        torchrec.EmbeddingBagConfig(30, 4, "second", feature_names=["both", "y"]),
    ]


def assert_same_rows(ours, theirs):
    state = {key: value for key, value in ours.state_dict().items() if not key.endswith(".ids")}
    assert_same(state, theirs.state_dict(), tolerance=1e-5)


@pytest.mark.parametrize(("pooling", "weighted"), [("SUM", False), ("MEAN", False), ("SUM", True)])
def test_a_bag_collection_loads_torchrecs_state_and_trains_as_it_does(pooling, weighted):
    configs = bag_configs(torchrec.PoolingType[pooling])
    torch.manual_seed(0)
    theirs = torchrec.EmbeddingBagCollection(configs, weighted)
    ours = hb.EmbeddingBagCollection(configs, weighted)
    ours.load_state_dict(theirs.state_dict())
    optimizers = [hb.optim.Adagrad(ours, lr=0.1), torch.optim.Adagrad(theirs.parameters(), lr=0.1)]
    for seed in range(3):
        actual, expected = (each(their_batch(seed, weighted=weighted)) for each in (ours, theirs))
        assert (actual.keys(), actual.length_per_key()) == (expected.keys(), expected.length_per_key())
        assert_same(actual.values(), expected.values(), tolerance=1e-5)
        ((actual.values() + expected.values()) * randn(8, 24, seed=seed)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_rows(ours, theirs)


def test_a_sequence_collection_loads_torchrecs_state_and_reads_as_it_does():
    configs = [
        torchrec.EmbeddingConfig(30, 4, "first", feature_names=["x", "both"]),
        torchrec.EmbeddingConfig(30, 4, "second", feature_names=["both", "y"]),
    ]
    theirs, ours = torchrec.EmbeddingCollection(configs), hb.EmbeddingCollection(configs)
    ours.load_state_dict(theirs.state_dict())
    actual, expected = ours(their_batch(0)), theirs(their_batch(0))
    assert list(actual) == list(expected)
    for name in expected:
        assert_same(actual[name].values(), expected[name].values())
        assert actual[name].lengths().tolist() == expected[name].lengths().tolist()
    assert [config.name for config in ours.embedding_configs()] == ["first", "second"]


def test_torchrecs_dlrm_trains_on_our_collection_as_on_its_own():
    def make(collection):
        configs = [torchrec.EmbeddingBagConfig(30, 8, f"t_{key}", feature_names=[key]) for key in "xy"]
        return dlrm.DLRM(collection(tables=configs), 5, [16, 8], [16, 1])

    torch.manual_seed(0)
    theirs, ours = make(torchrec.EmbeddingBagCollection), make(hb.EmbeddingBagCollection)
    ours.load_state_dict(theirs.state_dict())
    optimizers = [hb.optim.SGD(ours, lr=0.5)]
    optimizers += [torch.optim.SGD(each.parameters(), lr=0.5) for each in (ours, theirs)]
    for seed in range(4):
        actual, expected = (each(randn(8, 5, seed=seed), their_batch(seed)) for each in (ours, theirs))
        assert_same(actual, expected, tolerance=1e-5)
        ((actual - 1).square() + (expected - 1).square()).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_rows(ours, theirs)


def test_torchrecs_collection_takes_our_batches():
    theirs = torchrec.EmbeddingBagCollection(bag_configs())
    assert_close(theirs(random_batch(0, KEYS)).values(), theirs(their_batch(0)).values())


def test_torchrecs_batch_may_have_offsets_only():
    features = torchrec.KeyedJaggedTensor(["a"], ids(1, 2, 3), offsets=ids(0, 2, 3))
    ours = hb.KeyedJaggedTensor(["a"], ids(1, 2, 3), lengths=ids(2, 1))
    assert_same(one_table()(features).values(), one_table()(ours).values())


@pytest.mark.parametrize(
    ("bounds", "low", "high"), [({}, -0.1, 0.1), ({"weight_init_min": 1.0, "weight_init_max": 2.0}, 1, 2)]
)
def test_a_torchrec_config_keeps_its_own_initial_bounds(bounds, low, high):
    tables = hb.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(100, 4096, "a", **bounds)])
    row = tables(hb.KeyedJaggedTensor(["a"], ids(10**12), lengths=ids(1))).values().detach()
    assert [float(row.min()), float(row.max())] == pytest.approx([low, high], abs=(high - low) / 100)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("init_fn", torch.nn.init.zeros_),
        ("data_type", torchrec.DataType.INT8),
        ("pooling", torchrec.PoolingType.NONE),
        ("need_pos", True),
        ("num_embeddings_post_pruning", 5),
    ],
)
def test_a_torchrec_field_that_cannot_be_honoured_is_refused(field, value):
    with pytest.raises(ValueError, match=field):
        hb.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(10, 4, "a", **{field: value})])


def test_torchrecs_variable_stride_batch_is_refused():
    # Four bags would also be two keys of two samples, so only the flag can give it away.
    features = torchrec.KeyedJaggedTensor(
        ["a", "b"], ids(1, 2, 3, 4), lengths=ids(1, 1, 1, 1), stride_per_key_per_rank=[[1], [3]]
    )
    with pytest.raises(ValueError, match="stride"):
        one_table()(features)
