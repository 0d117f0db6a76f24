"""A frozen collection gives what the exported one gave, to within its format's precision."""

import concurrent.futures
import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hashbag as hb
from tests.serving.models import DTYPES, ERRORS, STORED, Model, features, fill, rows_of, swap_in
from tests.support import INT64_MAX, INT64_MIN, assert_same, batch, ids, one_table, randn, two_tables


@pytest.fixture
def freeze(tmp_path):
    def freeze(model, dtype="fp32", **options):
        hb.export(tmp_path / "tables.hb", model, dtype)
        return hb.open(tmp_path / "tables.hb", **options)

    return freeze


@pytest.mark.parametrize("dtype", DTYPES)
def test_frozen_collections_take_the_place_of_a_models_own(freeze, dtype, simd):
    model = Model()
    frozen = freeze(model, dtype)
    assert list(frozen) == ["bags", "tower.words"]
    served = swap_in(Model(filled=False), frozen).train()
    assert_same(served(features()), model(features()), 3 * ERRORS[dtype])
    assert not list(served.parameters())
    assert not served.state_dict()


def test_a_frozen_collection_describes_itself(freeze):
    bags, words = freeze(Model(), "int8", copy=True).values()
    configs = bags.embedding_bag_configs()
    assert [(c.name, c.embedding_dim, c.feature_names, c.pooling, c.hash_size) for c in configs] == [
        ("user", 5, ["a", "b"], "mean", None),
        ("bucket", 16, ["b"], "sum", 7),
        ("empty", 3, ["c"], "sum", None),
    ]
    assert (bags.is_weighted(), words.need_indices(), words.embedding_dim()) == (True, True, 4)
    assert [bags.table(c.name).ids().tolist() for c in configs] == [STORED.tolist(), [*range(7)], []]
    assert f"name='user', rows={len(STORED)}, dim=5, dtype='int8'" in repr(bags)
    with pytest.raises(ValueError, match='no table "item"'):
        bags.table("item")


@pytest.mark.parametrize("dim", [1, 2, 7, 32, 33, 128, 8192])
@pytest.mark.parametrize(("dtype", "steps"), [("int8", 255), ("int4", 15)])
def test_a_quantised_value_is_the_nearest_of_its_rows_levels(freeze, dim, dtype, steps):
    rows = randn(len(STORED), dim) * torch.logspace(-30, 30, len(STORED))[:, None]
    rows[1], rows[2], rows[3] = 0, -3.3, rows[3] / 100 + rows[3].max()
    tables = one_table(dim)
    tables.table("a").write(STORED, rows)
    read = freeze(tables, dtype)[""].table("a").read(STORED)
    half_step = (rows.amax(1) - rows.amin(1)) / steps / 2
    assert ((read - rows).abs().amax(1) <= half_step + 1e-6 * rows.abs().amax(1)).all()
    assert_same(read[1:3], rows[1:3])


def test_fp16_rounds_as_torch_does(freeze, simd):
    rows = randn(len(STORED), 37) * torch.logspace(-9, 4, len(STORED))[:, None]
    tables = one_table(37)
    tables.table("a").write(STORED, rows)
    assert_same(freeze(tables, "fp16")[""].table("a").read(STORED), rows.half().float())


def test_a_table_of_16_bit_rows_exports_exactly(freeze):
    tables = fill(one_table(dtype=torch.bfloat16), "a")
    assert_same(freeze(tables)[""].table("a").read(STORED), rows_of(STORED, 4).bfloat16().float())


def test_a_long_bag_gains_no_error_beyond_its_rows(freeze):
    tables, many = one_table(8), torch.arange(50_000)
    tables.table("a").write(many, randn(len(many), 8))
    frozen = freeze(tables, "int8")[""]
    pooled = frozen(hb.KeyedJaggedTensor(["a"], many, lengths=ids(len(many)))).values()
    assert (pooled - frozen.table("a").read(many).double().sum(0)).abs().max() < 0.01


any_id = st.integers(INT64_MIN, INT64_MAX) | st.integers(-3, 3)


@settings(max_examples=40)
@given(st.sets(any_id, max_size=30), st.lists(any_id, max_size=30))
def test_exactly_the_exported_ids_have_rows(freeze, stored, others):
    tables = one_table(1)
    tables.table("a").write(ids(*stored), torch.arange(1.0, len(stored) + 1)[:, None])
    table = freeze(tables)[""].table("a")
    expected = {row_id: place for place, row_id in enumerate(stored, 1)}
    asked = [*stored, *others, 0]
    assert table.read(asked)[:, 0].tolist() == [expected.get(row_id, 0) for row_id in asked]
    assert table.ids().tolist() == sorted(stored)


def test_a_large_table_is_compact_and_the_same_on_any_number_of_threads(tmp_path, set_threads):
    stored = torch.arange(-150_000, 150_000) << 32
    tables = fill(one_table(16), "a", stored)
    for threads in (1, 3):
        set_threads(threads)
        hb.export(tmp_path / str(threads), tables)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()
    assert (tmp_path / "1").stat().st_size < 1.04 * len(stored) * (8 + 64)
    asked = torch.cat([stored, stored + 1])[
        torch.randperm(600_000, generator=torch.Generator().manual_seed(0))
    ]
    lengths = torch.tensor([0, 1, 70, 4, 125], dtype=torch.int32).repeat(3000)
    many = hb.KeyedJaggedTensor(["a"], asked, lengths=lengths)
    assert_same(hb.open(tmp_path / "3")[""](many).values(), tables.eval()(many).values())


def test_threads_share_a_collection_whatever_the_order_of_their_keys(freeze):
    tables = fill(fill(two_tables(), "a"), "b").eval()
    frozen = freeze(tables)[""]
    a, b = [[3, 6], [9]] * 300, [[12], [0, 1]] * 300
    batches = [batch(a=a, b=b), batch(b=b, a=a)] * 100
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for pooled in pool.map(frozen, batches):
            assert_same(pooled.values(), tables(batches[0]).values())


def test_offsets_and_a_batch_of_no_samples(freeze):
    tables = fill(one_table(), "a").eval()
    frozen = freeze(tables)[""]
    by_offsets = hb.KeyedJaggedTensor(["a"], ids(3, 6, 9).int(), offsets=ids(0, 0, 3).int())
    assert_same(frozen(by_offsets).values(), tables(by_offsets).values())
    assert frozen(batch(a=[])).values().shape == (0, 4)
    assert frozen.table("a").read([]).shape == (0, 4)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (batch(b=[[1]]), 'feature "a", which the batch lacks'),
        (hb.KeyedJaggedTensor(["a"], ids(1), lengths=ids(2)), "lengths add up to 2"),
        (hb.KeyedJaggedTensor(["a"], ids(1), lengths=ids(2, -1)), "negative length"),
    ],
)
def test_a_bad_batch_is_refused_by_name(freeze, bad, message):
    with pytest.raises(ValueError, match=message):
        freeze(one_table())[""](bad)


def test_learned_weights_serve_but_do_not_train(freeze):
    frozen = freeze(fill(one_table(is_weighted=True), "a"))[""]
    pooled = frozen(batch(torch.tensor([2.0], requires_grad=True), a=[[3]])).values()
    assert_same(pooled.detach(), 2 * rows_of(ids(3), 4))
    with pytest.raises(RuntimeError, match="no gradient for per-id weights"):
        pooled.sum().backward()


def test_a_collection_held_twice_is_stored_once_under_both_names(freeze):
    shared = one_table()
    frozen = freeze(torch.nn.ModuleDict({"query": shared, "document": shared}))
    assert frozen["query"] is frozen["document"]


def test_a_served_model_copies_and_exports_again_but_does_not_pickle(freeze):
    served = swap_in(Model(filled=False), freeze(Model()))
    again = swap_in(Model(filled=False), freeze(copy.deepcopy(served)))
    assert_same(again(features()), Model()(features()))
    with pytest.raises(TypeError, match=r"hashbag\.open in each process"):
        pickle.dumps(served)
