"""What a lookup returns, and that it leaves no trace."""

import sys
from pathlib import Path

import pytest
import torch

import hashbag as hb
from tests.support import (
    EXTREME_IDS,
    assert_close,
    assert_same,
    batch,
    ids,
    initial_rows,
    one_table,
    randn,
    random_batch,
    snapshot,
    step_count,
    train,
    two_tables,
)


def filled(**config):
    """Row i is (i, 10 i), for i from 1 to 4."""
    tables = one_table(dim=2, **config)
    tables.table("a").write(ids(1, 2, 3, 4), torch.tensor([[1.0, 10], [2, 20], [3, 30], [4, 40]]))
    return tables


@pytest.mark.parametrize(
    ("pooling", "first_column"),
    [("sum", [3, 0, 10]), (hb.PoolingType.SUM, [3, 0, 10]), ("mean", [1.5, 0, 2.5]),
     (hb.PoolingType.MEAN, [1.5, 0, 2.5])],
)  # fmt: skip
def test_a_bag_is_the_sum_or_mean_of_its_rows(simd, pooling, first_column):
    pooled = filled(pooling=pooling)(batch(a=[[1, 2], [], [4, 1, 4, 1]]))
    assert pooled["a"].tolist() == [[x, 10 * x] for x in first_column]


@pytest.mark.parametrize("bags", [[[], [1]], [[1], []], [[], []], []])
def test_empty_mean_bags_give_zeros_and_update_nothing(simd, bags):
    tables = filled(pooling="mean")
    sparse = hb.optim.SGD(tables, lr=1.0)
    pooled = tables(batch(a=bags))["a"]
    assert pooled.shape == (len(bags), 2)
    assert pooled.tolist() == [[1, 10] if bag else [0, 0] for bag in bags]
    pooled.sum().backward()
    sparse.step()
    first = [0, 9] if [1] in bags else [1, 10]
    assert len(tables.table("a")) == 4
    assert tables.table("a").read(ids(1, 2, 3, 4)).tolist() == [first, [2, 20], [3, 30], [4, 40]]


@pytest.mark.parametrize("learn_weights", [False, True])
@pytest.mark.parametrize(("pooling", "share"), [("sum", 1.0), ("mean", 0.5)])
def test_weights_scale_rows_and_their_gradients(simd, pooling, share, learn_weights):
    tables = filled(is_weighted=True, pooling=pooling)
    sparse = hb.optim.SGD(tables, lr=1.0)
    weights = torch.tensor([2.0, 0.5], requires_grad=learn_weights)
    pooled = tables(batch(a=[[1, 2]], weights=weights))["a"]
    assert pooled.tolist() == [[3 * share, 30 * share]]
    pooled.sum().backward()
    sparse.step()
    assert_same(weights.grad, torch.tensor([11.0, 22.0]) * share if learn_weights else None)
    expected = torch.tensor([[1.0, 10], [2, 20]]) - share * torch.tensor([[2.0], [0.5]])
    assert_same(tables.table("a").read(ids(1, 2)), expected)


@pytest.mark.parametrize("mode", ["eval", "frozen"])
def test_weights_learn_over_a_table_that_does_not(mode):
    tables = filled(is_weighted=True)
    tables.train(mode != "eval").table("a").requires_grad_(mode != "frozen")
    weights = torch.tensor([2.0, -1.0, 5.0], requires_grad=True)
    tables(batch(a=[[1, 2, 99]], weights=weights)).values().sum().backward()
    assert weights.grad.tolist() == [11, 22, 0]


def test_an_unweighted_collection_ignores_weights():
    assert filled()(batch(a=[[1, 2]], weights=[5.0, 5.0]))["a"].tolist() == [[3, 30]]


def test_a_mean_counts_unseen_ids_in_eval():
    assert filled(pooling="mean").eval()(batch(a=[[4, 97, 98, 99]]))["a"].tolist() == [[1, 10]]


def test_outputs_follow_the_tables_order_and_name_a_feature_that_two_share():
    tables = hb.EmbeddingBagCollection(
        tables=[
            hb.EmbeddingBagConfig(name="second", embedding_dim=2, feature_names=["z", "both"]),
            hb.EmbeddingBagConfig(name="first", embedding_dim=3, feature_names=["both"]),
            hb.EmbeddingBagConfig(name="own", embedding_dim=1),
        ]
    )
    features = batch(own=[[1]], extra=[[2, 3]], both=[[4]], z=[[5]])
    pooled = tables(features)
    assert pooled.keys() == ["z", "both@second", "both@first", "own"]
    assert pooled.length_per_key() == [2, 2, 3, 1]
    assert list(tables.unpooled(features)) == pooled.keys()
    assert [config.name for config in tables.embedding_bag_configs()] == ["second", "first", "own"]


def test_the_order_of_keys_may_change_between_batches_even_in_place():
    tables = two_tables()
    features = batch(a=[[1]], b=[[2, 3]])
    tables(features)
    features.keys().reverse()
    assert_same(tables(features).values(), two_tables()(batch(a=[[2, 3]], b=[[1]])).values())


def test_an_unpooled_lookup_gives_each_id_its_row():
    sequence = filled(pooling="mean").unpooled(batch(extra=[[9], [], []], a=[[2, 1], [], [2]]))["a"]
    assert sequence.values().tolist() == [[2, 20], [1, 10], [2, 20]]
    assert sequence.lengths().tolist() == [2, 0, 1]


def test_any_object_with_the_accessors_is_a_batch():
    class Features:
        def __getattr__(self, name):
            if name == "stride_or_none" or name.startswith("_"):
                raise AttributeError(name)
            return getattr(batch(a=[[1, 2], [3]]), name)

    assert filled()(Features())["a"].tolist() == [[3, 30], [3, 30]]


def test_a_later_lookup_leaves_earlier_outputs_alone():
    tables = one_table(dim=64).eval()
    tables.table("a").write(torch.arange(8), torch.arange(8.0)[:, None].expand(8, 64))
    # Only views are kept, so reused output memory must follow the storage and not the tensor.
    kept = [tables(batch(a=[[row]] * 4096))["a"][:, 1].detach() for row in range(8)]
    assert [output.unique().tolist() for output in kept] == [[row] for row in range(8)]


def test_an_output_may_be_changed_in_place():
    tables = filled()
    sparse = hb.optim.SGD(tables, lr=1.0)
    tables(batch(a=[[1]])).values().mul_(3).sum().backward()
    sparse.step()
    assert tables.table("a").read(ids(1)).tolist() == [[-2, 7]]


def test_an_initial_value_depends_on_the_seed_the_name_and_the_id():
    some = ids(*EXTREME_IDS, 1, 2**32, 2**32 + 1)
    rows = [initial_rows(some), initial_rows(some, seed=1), initial_rows(some, name="b")]
    assert len(torch.cat(rows).unique(dim=0)) == 3 * len(some)


def test_an_initial_value_depends_on_nothing_else(simd):
    expected = initial_rows(ids(5, 6), dim=3, name="b")
    torch.manual_seed(123)
    tables = two_tables(num_embeddings=1000, pooling="mean")
    train(tables, hb.optim.Adam(tables, lr=0.1), batch(a=[[5, 6]], b=[[7, 8]]))
    assert_same(tables(batch(b=[[6], [5]], a=[[], []]))["b"].detach(), expected.flip(0))


def test_initial_values_are_the_same_on_every_instruction_set(simd):
    actual = initial_rows(torch.arange(50), dim=37)
    hb._engine.use_simd("portable")
    assert_same(actual, initial_rows(torch.arange(50), dim=37), tolerance=1e-8)


@pytest.mark.parametrize("hash_size", [None, 4096])
@pytest.mark.parametrize(
    ("bounds", "low", "high"), [({}, -0.01, 0.01), ({"weight_init_min": 2.0, "weight_init_max": 5.0}, 2, 5)]
)
def test_initial_values_are_uniform_and_uncorrelated(bounds, low, high, hash_size):
    rows = initial_rows(torch.arange(4096), dim=16, hash_size=hash_size, **bounds)
    assert low <= rows.min() <= rows.max() <= high
    # Each limit is more than five standard deviations.
    assert (rows.histc(16, low, high) - 4096).abs().max() < 350
    assert (torch.cat([rows[1:], rows[:-1]], 1).T.corrcoef() - torch.eye(32)).abs().max() < 0.09


def test_an_unseen_id_is_one_vector_and_only_a_step_inserts_it():
    tables = one_table()
    sparse = hb.optim.SGD(tables, lr=1.0)
    first, second = (tables(batch(a=[[1], [2], [3], [3]])).values() for _ in range(2))
    assert_same(first, second)
    assert_same(first[2], first[3])
    assert len(first.detach().unique(dim=0)) == 3
    (first + second).sum().backward()
    assert len(tables.table("a")) == 0
    sparse.step()
    assert tables.table("a").ids().tolist() == [1, 2, 3]
    assert_close(tables.table("a").read(ids(1, 2, 3)), first.detach()[:3] - torch.tensor([[2.0], [2], [4]]))


def test_eval_reads_unseen_ids_as_zeros_and_changes_nothing():
    tables = one_table()
    sparse = hb.optim.Adam(tables, lr=0.1)
    train(tables, sparse, batch(a=[[1]]))
    before, stats = snapshot(tables, sparse), tables.table("a").stats()
    pooled = tables.eval()(batch(a=[[2, 3], [4]])).values()
    assert_same(pooled, torch.zeros(2, 4))
    (pooled * torch.ones(4, requires_grad=True)).sum().backward()
    sparse.step()
    assert_same(snapshot(tables, sparse), before)
    assert tables.table("a").stats() == stats
    assert step_count(sparse) == 1


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_mode_and_not_autograd_decides_what_an_unseen_id_reads_as(context):
    tables = one_table()
    sparse = hb.optim.SGD(tables, lr=0.1)
    with context():
        pooled = tables(batch(a=[[1]])).values()
    assert not pooled.requires_grad
    assert_same(pooled, initial_rows(ids(1)))
    train(tables, sparse, batch(a=[[2]]))
    assert tables.table("a").ids().tolist() == [2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_lookups_with_no_backward_use_flat_memory():
    def resident_pages_after(lookups):
        for seed in lookups:
            tables(hb.KeyedJaggedTensor(["a"], torch.arange(4000) + 4000 * seed, lengths=lengths))
        return int(Path("/proc/self/statm").read_text().split()[1])

    tables, lengths = one_table(dim=16), torch.full((400,), 10)
    sparse = hb.optim.SGD(tables, lr=0.1)
    warm = resident_pages_after(range(100))
    # Keeping only the ids would take 24,000 pages.
    assert resident_pages_after(range(3000)) - warm < 4000
    sparse.step()
    assert len(tables.table("a")) == 0


LAYOUTS = {
    "sliced": lambda t: torch.cat([t, t])[len(t) :],
    "strided": lambda t: torch.stack([t, t + 1], -1)[..., 0],
    "transposed": lambda t: t.t().contiguous().t(),
    "narrow": lambda t: t.half() if t.is_floating_point() else t.int(),
    "wide": lambda t: t.double() if t.is_floating_point() else t,
    "expanded": lambda t: t[:1].expand(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("part", ["values", "lengths", "weights", "gradient"])
def test_the_layout_of_an_input_does_not_matter(part, layout):
    def run(values, lengths, weights, gradient):
        tables = one_table(is_weighted=True)
        sparse = hb.optim.SGD(tables, lr=0.1)
        pooled = tables(hb.KeyedJaggedTensor(["a"], values, weights, lengths)).values()
        pooled.backward(gradient)
        sparse.step()
        return [pooled, snapshot(tables)]

    plain = {"values": ids(-5, 7, 7, 1, 2, 3), "lengths": ids(2, 1, 3), "weights": randn(6)}
    plain["gradient"] = randn(3, 4)
    odd = LAYOUTS[layout](plain[part])
    assert_same(run(**plain | {part: odd}), run(**plain | {part: odd.to(plain[part].dtype).contiguous()}))


def test_a_lookup_leaves_the_callers_tensors_alone():
    tables, features = two_tables(hash_size=3, pooling="mean"), random_batch(0)
    sparse, gradient = hb.optim.Adam(tables, lr=0.1), randn(8, 7)
    tables(features).values().backward(gradient)
    hb.optim.clip_grad_norm_(tables, 0.1)
    sparse.step()
    assert_same(gradient, randn(8, 7))
    assert_same(
        [features.values(), features.lengths()], [random_batch(0).values(), random_batch(0).lengths()]
    )
