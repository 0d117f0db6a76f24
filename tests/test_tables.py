"""Table handles, hash_size and max_rows."""

import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hashbag as hb
from tests.support import (
    EXTREME_IDS,
    assert_same,
    backward,
    batch,
    ids,
    initial_rows,
    make_optimizer,
    one_table,
    randn,
    snapshot,
    train,
    two_tables,
)

UNIVERSE = [*EXTREME_IDS, *range(1, 60), *(n << 40 for n in range(1, 20))]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.booleans(), st.lists(st.sampled_from(UNIVERSE), max_size=60)), max_size=12))
def test_a_table_behaves_as_a_dict(simd, operations):
    table, expected = one_table(dim=1).table("a"), {}
    for number, (is_write, some) in enumerate(operations):
        if is_write:
            rows = torch.arange(len(some)) + 100.0 * number + 1
            table.write(ids(*some), rows[:, None])
            expected.update(zip(some, rows.tolist(), strict=True))
        else:
            table.erase(ids(*some))
            expected = {key: value for key, value in expected.items() if key not in some}
        assert len(table) == len(expected)
        assert table.ids().tolist() == sorted(expected)
        assert table.read(ids(*UNIVERSE))[:, 0].tolist() == [expected.get(key, 0) for key in UNIVERSE]


def test_the_last_duplicate_of_a_large_write_wins(set_threads):
    set_threads(5)
    table, positions = one_table(dim=1).table("a"), torch.arange(200_000)
    table.write(positions % 1000, positions[:, None].float())
    assert_same(table.read(torch.arange(1000)), positions[-1000:, None].float())


def test_a_handle_takes_any_layout_and_shares_no_memory():
    table, rows = one_table().table("a"), randn(4, 2).double().requires_grad_()
    table.write(ids(1, 0, 2, 0).int()[::2], rows.T)
    table.read(ids(1, 2)).zero_()
    table.ids().zero_()
    assert_same(table.read(table.ids()), randn(4, 2).T)


def test_a_handle_outlives_its_collection():
    table = one_table().table("a")
    gc.collect()
    table.write(ids(1), torch.ones(1, 4))
    assert table.read(ids(1)).tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize("hash_size", [None, 5])
@pytest.mark.parametrize("name", ["Adagrad", "RowwiseAdagrad"])
def test_write_keeps_optimizer_state_and_erase_forgets_it(name, hash_size):
    def step(bag, gradient):
        tables(batch(a=[bag])).values().backward(torch.tensor([[gradient]]))
        sparse.step()

    tables = one_table(dim=1, hash_size=hash_size, weight_init_min=0.0, weight_init_max=0.0)
    table, sparse = tables.table("a"), make_optimizer(name, tables, lr=1.0, initial_accumulator_value=9.0)
    step([1, 2], 12.0)
    table.erase(ids(2))
    # Id 3 may be given the row that id 2 left.
    table.write(ids(1, 3), torch.zeros(2, 1))
    step([1, 2, 3], 4.0)
    assert table.read(ids(1, 2, 3))[:, 0].tolist() == pytest.approx([-4 / 13, -4 / 5, -4 / 5])


def test_erased_rows_are_used_again():
    table, rows = one_table(dim=64).table("a"), torch.ones(10_000, 64)
    sizes = []
    for turn in range(20):
        table.write(torch.arange(10_000) + 10_000 * turn, rows)
        sizes.append(table.stats()["weight_bytes"] + table.stats()["index_bytes"])
        table.erase(table.ids())
    assert max(sizes) < 2 * sizes[0]


@pytest.mark.parametrize(("name", "floats"), [("SGD", 0), ("RowwiseAdagrad", 1), ("Adam", 32)])
def test_stats_count_rows_and_bytes(name, floats):
    tables = one_table(dim=16)
    sparse = make_optimizer(name, tables)
    train(tables, sparse, batch(a=[list(range(50_000))]))
    stats = tables.table("a").stats()
    assert (stats["rows"], stats["dim"]) == (50_000, 16)
    assert 64 <= stats["weight_bytes"] / 50_000 <= 128
    assert 4 * floats <= stats["state_bytes"] / 50_000 <= 8 * floats
    assert 8 <= stats["index_bytes"] / 50_000 <= 64


def test_num_embeddings_only_reserves_room():
    tables = one_table(num_embeddings=2)
    assert len(tables.table("a")) == 0
    train(tables, hb.optim.SGD(tables, lr=0.1), batch(a=[[-5, 1, 2, 10**12]]))
    assert tables.table("a").ids().tolist() == [-5, 1, 2, 10**12]


@pytest.mark.parametrize("size", [1, 2, 7, 64, 1000, 1_000_003])
def test_a_hashed_row_is_the_id_modulo_the_size_as_python_takes_it(simd, size):
    tables = one_table(dim=1, hash_size=size).eval()
    tables.table("a").write(torch.arange(size), torch.arange(size)[:, None].float())
    some = [*UNIVERSE, size, -size, -size - 1, *((randn(500).double() * 2**60).long() + 1).tolist()]
    expected = [each % size for each in some]
    assert tables(batch(a=[[each] for each in some])).values()[:, 0].tolist() == expected
    assert tables.table("a").read(ids(*some))[:, 0].tolist() == expected


def test_every_row_of_a_hashed_table_always_exists():
    tables, expected = one_table(hash_size=5), initial_rows(torch.arange(5))
    table = tables.table("a")
    assert_same(table.read(torch.arange(5)), expected)
    table.write(ids(-1), torch.ones(1, 4))
    assert table.read(ids(4)).tolist() == [[1, 1, 1, 1]]
    table.erase(ids(9))
    assert (len(table), table.ids().tolist(), table.stats()["index_bytes"]) == (5, [0, 1, 2, 3, 4], 0)
    assert_same(table.read(torch.arange(5)), expected)


def test_a_table_may_fill_exactly_and_go_on_training():
    tables = one_table(max_rows=3, feature_names=["x", "y"])
    sparse = hb.optim.SGD(tables, lr=0.1)
    for _ in range(2):
        backward(tables, batch(x=[[1, 2, 2]], y=[[2, 3]]))
        backward(tables, batch(x=[[3]], y=[[1]]))
        sparse.step()
    tables.table("a").write(ids(1, 1, 2, 3), torch.ones(4, 4))
    assert tables(batch(x=[[4]], y=[[5]])).values().all()
    assert tables.table("a").ids().tolist() == [1, 2, 3]


@pytest.mark.parametrize("apart", [False, True], ids=["one collection", "two collections"])
def test_a_full_table_stops_the_whole_step_and_the_gradient_waits(apart):
    def prepare(max_rows):
        parts = (
            [one_table(), one_table(name="b", max_rows=max_rows)]
            if apart
            else [two_tables(max_rows=max_rows)]
        )
        model = torch.nn.ModuleList(parts)
        sparse = hb.optim.Adam(model, lr=0.1)
        for features in (batch(a=[[1]], b=[[1, 2]]), batch(a=[[1, 5]], b=[[1, 3]])):
            sparse.step()
            for tables in parts:
                backward(tables, features)
        return model, sparse

    model, sparse = prepare(max_rows=2)
    before = snapshot(model, sparse)
    with pytest.raises(hb.TableFullError, match='"b"') as caught:
        sparse.step()
    assert isinstance(caught.value, RuntimeError)
    assert_same(snapshot(model, sparse), before)

    reference, of_reference = prepare(max_rows=None)
    for each, optimizer in ((model, sparse), (reference, of_reference)):
        each[-1].table("b").erase(ids(2))
        optimizer.step()
    assert_same(snapshot(model, sparse), snapshot(reference, of_reference))


def test_a_write_that_does_not_fit_changes_nothing():
    tables = one_table(max_rows=2)
    tables.table("a").write(ids(1), torch.ones(1, 4))
    before = snapshot(tables)
    with pytest.raises(hb.TableFullError, match='"a"'):
        tables.table("a").write(ids(1, 2, 3), torch.zeros(3, 4))
    assert_same(snapshot(tables), before)


@pytest.mark.parametrize(
    ("some", "rows", "error"),
    [
        (ids(1, 2), torch.ones(1, 4), ValueError),
        (ids(1, 2), torch.ones(2, 5), ValueError),
        (ids(1, 2), torch.ones(4, 2), ValueError),
        (ids(1, 2), torch.ones(8), ValueError),
        (torch.tensor([1.0, 2.0]), torch.ones(2, 4), TypeError),
    ],
)
def test_a_malformed_write_is_refused(some, rows, error):
    table = one_table().table("a")
    with pytest.raises(error):
        table.write(some, rows)
    assert len(table) == 0


def test_an_unknown_table_is_named():
    with pytest.raises(ValueError, match="missing"):
        one_table().table("missing")


def test_one_table_of_a_frozen_model_can_be_thawed():
    tables = two_tables().requires_grad_(False)
    tables.table("b").requires_grad_(True)
    train(tables, hb.optim.SGD(tables, lr=0.1), batch(a=[[1]], b=[[2]]))
    assert [len(tables.table(name)) for name in "ab"] == [0, 1]
