"""state_dict, copies and pickles."""

import copy
import io
import pickle

import pytest
import torch

import hashbag as hb
from tests.support import (
    EXTREME_IDS,
    OPTIMIZERS,
    Model,
    assert_same,
    backward,
    batch,
    ids,
    make_optimizer,
    one_table,
    randn,
    random_batch,
    snapshot,
    step_count,
    train,
    two_tables,
)

BATCHES = [random_batch(seed, vocabulary=60) for seed in range(6)]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_the_state_is_each_tables_sorted_ids_and_their_rows():
    tables = two_tables(hash_size=2)
    tables.table("a").write(ids(7, -3), randn(2, 4))
    tables.table("b").write(ids(0, 1), randn(2, 3))
    expected = {
        "a.ids": ids(-3, 7),
        "a.weight": randn(2, 4).flip(0),
        "b.ids": ids(0, 1),
        "b.weight": randn(2, 3),
    }
    assert_same(tables.state_dict(), {f"embedding_bags.{key}": value for key, value in expected.items()})


def test_an_empty_sequence_table_has_its_state_under_the_models_prefix():
    tables = hb.EmbeddingCollection(tables=[hb.EmbeddingConfig(name="a", embedding_dim=3)])
    expected = {"sparse.embeddings.a.ids": ids(), "sparse.embeddings.a.weight": torch.zeros(0, 3)}
    assert_same(torch.nn.ModuleDict({"sparse": tables}).state_dict(), expected)


def test_extreme_ids_are_distinct_rows_also_after_a_save_and_load(simd):
    tables, loaded = one_table(dim=1, weight_init_min=0.0, weight_init_max=0.0), one_table(dim=1)
    sparse, rows = hb.optim.SGD(tables, lr=1.0), torch.arange(1.0, 6.0)[:, None]
    tables(batch(a=[[each] for each in EXTREME_IDS])).values().backward(-rows)
    sparse.step()
    loaded.load_state_dict(through_a_file(tables.state_dict()))
    for table in (tables.table("a"), loaded.table("a")):
        assert table.ids().tolist() == EXTREME_IDS
        assert_same(table.read(table.ids()), rows)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["model first", "optimizer first"])
@pytest.mark.parametrize("used", [False, True], ids=["into new", "into used"])
def test_a_resumed_run_has_the_same_bits(name, order, used):
    tables, resumed = two_tables(hash_size=11), two_tables(hash_size=11)
    sparse, of_resumed = make_optimizer(name, tables, weight_decay=0.1), make_optimizer(name, resumed, lr=9.0)
    if used:
        train(resumed, of_resumed, *BATCHES[2:])
    train(tables, sparse, *BATCHES[:3])
    saved = through_a_file([tables.state_dict(), sparse.state_dict()])
    for index in order:
        (resumed, of_resumed)[index].load_state_dict(saved[index])
    train(tables, sparse, *BATCHES[3:])
    train(resumed, of_resumed, *BATCHES[3:])
    assert_same(snapshot(resumed, of_resumed), snapshot(tables, sparse))
    assert step_count(of_resumed) == 6


def test_optimizer_state_cannot_take_a_table_past_max_rows_but_loads_after_the_model():
    tables, resumed = one_table(max_rows=2), one_table(max_rows=2)
    sparse, of_resumed = hb.optim.Adam(tables, lr=0.1), hb.optim.Adam(resumed, lr=0.1)
    train(tables, sparse, batch(a=[[1, 2]]))
    train(resumed, of_resumed, batch(a=[[3, 4]]))
    before = snapshot(resumed, of_resumed)
    with pytest.raises(hb.TableFullError, match="max_rows=2"):
        of_resumed.load_state_dict(sparse.state_dict())
    assert_same(snapshot(resumed, of_resumed), before)
    resumed.load_state_dict(tables.state_dict())
    of_resumed.load_state_dict(sparse.state_dict())
    assert_same(snapshot(resumed, of_resumed), snapshot(tables, sparse))


@pytest.mark.parametrize("rows", [2, 4])
def test_a_hashed_table_refuses_the_state_of_another_size(rows):
    with pytest.raises(RuntimeError, match="hash_size"):
        one_table(hash_size=3).load_state_dict(one_table(hash_size=rows).state_dict())


def test_optimizer_state_loaded_first_survives_another_save():
    tables = two_tables()
    sparse, loaded = hb.optim.Adam(tables, lr=0.1), hb.optim.Adam(two_tables(), lr=0.1)
    train(tables, sparse, *BATCHES)
    loaded.load_state_dict(sparse.state_dict())
    assert_same(loaded.state_dict(), sparse.state_dict())


def test_loading_an_untrained_optimizers_state_resets_a_used_one():
    tables = two_tables()
    sparse = hb.optim.Adam(tables, lr=0.1)
    saved = snapshot(tables, sparse)
    train(tables, sparse, *BATCHES)
    expected = snapshot(tables, sparse)
    sparse.load_state_dict(saved[1])
    tables.load_state_dict(saved[0])
    train(tables, sparse, *BATCHES)
    assert_same(snapshot(tables, sparse), expected)


def test_a_load_replaces_the_rows_and_keeps_the_optimizer_state_of_ids_that_stay():
    def step(gradient):
        tables(batch(a=[[1, 2]])).values().backward(torch.tensor([[gradient]]))
        sparse.step()

    tables = one_table(dim=1, weight_init_min=0.0, weight_init_max=0.0)
    sparse = hb.optim.Adagrad(tables, lr=1.0)
    step(3.0)
    tables.load_state_dict({"embedding_bags.a.ids": ids(5, 2), "embedding_bags.a.weight": torch.zeros(2, 1)})
    assert tables.table("a").ids().tolist() == [2, 5]
    step(4.0)
    assert tables.table("a").read(ids(1, 2)).flatten().tolist() == pytest.approx([-4 / 4, -4 / 5])


@pytest.mark.parametrize("hash_size", [None, 3])
def test_rows_with_no_ids_load_as_ids_from_zero(hash_size):
    tables = one_table(hash_size=hash_size)
    tables.load_state_dict({"embedding_bags.a.weight": randn(3, 4).double()})
    assert_same(tables.table("a").ids(), torch.arange(3))
    assert_same(tables.table("a").read(torch.arange(3)), randn(3, 4))


@pytest.mark.parametrize(
    "change",
    [
        {"b.weight": torch.zeros(2, 4)},
        {"b.weight": torch.zeros(1, 3)},
        {"b.weight": torch.zeros(6)},
        {"b.ids": torch.tensor([1.0, 2.0])},
        {"b.ids": ids(1, 2, 3, 4), "b.weight": torch.zeros(4, 3)},
    ],
    ids=["wrong width", "too few rows", "flat rows", "float ids", "more than max_rows"],
)
def test_a_bad_state_is_refused_before_any_table_changes(change):
    tables = two_tables(max_rows=3)
    train(tables, hb.optim.SGD(tables, lr=0.1), batch(a=[[8]], b=[[9]]))
    before = snapshot(tables)
    state = {"a.ids": ids(1), "a.weight": torch.ones(1, 4), "b.ids": ids(1, 2), "b.weight": torch.ones(2, 3)}
    with pytest.raises((RuntimeError, ValueError, TypeError), match=r'"b"|\.b\b'):
        tables.load_state_dict({f"embedding_bags.{key}": value for key, value in (state | change).items()})
    assert_same(snapshot(tables), before)


def test_missing_and_unexpected_keys_are_reported_as_torch_does():
    tables = one_table()
    tables.table("a").write(ids(1), torch.ones(1, 4))
    state = one_table(name="b").state_dict()
    with pytest.raises(RuntimeError, match=r"embedding_bags\.a\.weight"):
        tables.load_state_dict(state)
    report = tables.load_state_dict(state, strict=False)
    assert "embedding_bags.a.weight" in report.missing_keys
    assert sorted(report.unexpected_keys) == sorted(state)
    assert len(tables.table("a")) == 1


@pytest.mark.parametrize(("name", "dim"), [("Adagrad", 4), ("RowwiseAdam", 4), ("Adam", 5)])
def test_another_kind_of_optimizers_state_is_refused(name, dim):
    tables, other = one_table(), one_table(dim)
    sparse, of_other = hb.optim.Adam(tables, lr=0.1), make_optimizer(name, other, lr=0.5)
    train(tables, sparse, BATCHES[0])
    train(other, of_other, *BATCHES)
    before = snapshot(tables, sparse)
    with pytest.raises(ValueError, match=r'"a"|Adam'):
        sparse.load_state_dict(of_other.state_dict())
    assert_same(snapshot(tables, sparse), before)


def test_loading_with_assign_leaves_the_tables_trainable():
    model, reference = Model(), Model()
    sparse = hb.optim.SGD(model, lr=0.1)
    model.load_state_dict(reference.state_dict(), assign=True)
    train(model.tables, sparse, *BATCHES)
    train(reference.tables, hb.optim.SGD(reference, lr=0.1), *BATCHES)
    assert_same(snapshot(model), snapshot(reference))


CLONES = {"deepcopy": copy.deepcopy, "pickle": lambda what: pickle.loads(pickle.dumps(what))}


@pytest.mark.parametrize("how", CLONES)
def test_a_cloned_model_is_equal_and_independent(how):
    tables = two_tables(seed=5, hash_size=11)
    sparse = hb.optim.Adam(tables, lr=0.1)
    train(tables, sparse, *BATCHES[:2])
    clone, before = CLONES[how](tables), snapshot(tables, sparse)
    assert_same(clone(BATCHES[2]).values(), tables(BATCHES[2]).values())
    train(clone, hb.optim.SGD(clone, lr=0.1), *BATCHES)
    assert_same(snapshot(tables, sparse), before)
    assert len(clone.table("a")) > len(tables.table("a"))


@pytest.mark.parametrize("how", CLONES)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_a_model_cloned_with_its_optimizer_trains_on_with_the_same_bits(how, name, optimizer_first):
    tables = two_tables(seed=5, hash_size=11)
    pair = [tables, make_optimizer(name, tables)]
    train(*pair, *BATCHES[:3])
    direction = -1 if optimizer_first else 1
    clones = CLONES[how](pair[::direction])[::direction]
    train(*pair, *BATCHES[3:])
    train(*clones, *BATCHES[3:])
    assert_same(snapshot(*clones), snapshot(*pair))


@pytest.mark.parametrize("how", CLONES)
def test_a_clone_keeps_frozen_tables_frozen_and_full_tables_full(how):
    tables = two_tables(max_rows=1)
    tables.table("a").requires_grad_(False)
    clone = CLONES[how](tables)
    assert not clone(BATCHES[0])["a"].any()
    with pytest.raises(hb.TableFullError):
        clone.table("b").write(ids(1, 2), torch.ones(2, 3))


@pytest.mark.parametrize("how", CLONES)
def test_cloning_between_backward_and_step_leaves_the_original_its_gradient(how):
    tables = one_table()
    sparse = hb.optim.SGD(tables, lr=0.1)
    backward(tables, batch(a=[[1]]))
    clone = CLONES[how](tables)
    sparse.step()
    assert (len(tables.table("a")), len(clone.table("a"))) == (1, 0)
