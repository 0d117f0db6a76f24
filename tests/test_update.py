"""When a gradient is kept, used and dropped."""

import copy
import gc

import pytest
import torch

import hashbag as hb
from tests.support import (
    OPTIMIZERS,
    Model,
    assert_close,
    assert_same,
    backward,
    batch,
    ids,
    make_optimizer,
    one_table,
    random_batch,
    snapshot,
    step_count,
    train,
    two_tables,
)

ZEROS = {"weight_init_min": 0.0, "weight_init_max": 0.0}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SGD", [-0.5, 3.5]),
        ("Adagrad", [-0.5, 0.5]),
        ("RowwiseAdagrad", [-0.1, 0.7]),
        ("Adam", [-0.5, 0.5]),
        ("RowwiseAdam", [-0.1, 0.7]),
    ],
)
def test_two_features_on_one_table_sum_their_gradients_into_one_update(simd, name, expected):
    # The summed gradient is (1, -7), whose root mean square is 5.
    tables = one_table(dim=2, feature_names=["x", "y"], **ZEROS)
    sparse = make_optimizer(name, tables, lr=0.5)
    tables(batch(x=[[9]], y=[[9, 9]])).values().backward(torch.tensor([[3.0, -1, -1, -3]]))
    sparse.step()
    assert_close(tables.table("a").read(ids(9)), torch.tensor([expected]))


@pytest.mark.parametrize("name", OPTIMIZERS[1:])
def test_the_default_epsilon_is_torchs(name):
    tables = one_table(dim=1, **ZEROS)
    sparse = make_optimizer(name, tables, lr=1.0)
    epsilon = 1e-8 if name.endswith("Adam") else 1e-10
    tables(batch(a=[[1]])).values().backward(torch.tensor([[epsilon]]))
    sparse.step()
    assert tables.table("a").read(ids(1)).item() == pytest.approx(-0.5, rel=1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_touched_rows_change_even_with_momentum_and_weight_decay(name):
    tables = one_table()
    sparse = make_optimizer(name, tables, weight_decay=0.5)
    train(tables, sparse, batch(a=[[1, 2]]))
    before = tables.table("a").read(ids(1, 2))
    train(tables, sparse, batch(a=[[2]]))
    assert (tables.table("a").read(ids(1, 2)) != before).tolist() == [[False] * 4, [True] * 4]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_zero_gradient_inserts_the_row_at_its_initial_value(simd, name):
    tables = one_table()
    sparse = make_optimizer(name, tables)
    pooled = tables(batch(a=[[1]])).values()
    pooled.backward(torch.zeros(1, 4))
    sparse.step()
    assert_same(tables.table("a").read(ids(1)), pooled.detach())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_micro_batches_then_one_step_equal_one_large_batch(name):
    whole, parts = one_table(pooling="mean"), one_table(pooling="mean")
    of_whole, of_parts = make_optimizer(name, whole), make_optimizer(name, parts)
    bags = [[1, 2], [2], [], [3, 1, 1], [4], [2, 5]]
    for _ in range(2):
        train(whole, of_whole, batch(a=bags))
        for start in (0, 2, 4):
            backward(parts, batch(a=bags[start : start + 2]))
        of_parts.step()
    assert_close(snapshot(parts), snapshot(whole))


def test_a_step_uses_the_gradient_up():
    tables = one_table()
    sparse = hb.optim.Adam(tables, lr=0.1)
    backward(tables, batch(a=[[1]]))
    sparse.step()
    before = snapshot(tables, sparse)
    sparse.step()
    assert_same(snapshot(tables, sparse), before)
    assert step_count(sparse) == 1


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_drops_the_gradient(set_to_none):
    tables = one_table()
    sparse = hb.optim.Adam(tables, lr=0.1)
    backward(tables, batch(a=[[1]]))
    sparse.zero_grad(set_to_none)
    sparse.step()
    assert (len(tables.table("a")), step_count(sparse)) == (0, 0)
    train(tables, sparse, batch(a=[[2]]))
    assert tables.table("a").ids().tolist() == [2]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("who", ["model", "dense optimizer", "sparse optimizer"])
@pytest.mark.parametrize("after_forward", [False, True])
def test_the_backward_after_any_zero_grad_starts_afresh(who, set_to_none, after_forward):
    model, reference = Model(), Model()
    sparse, of_reference = hb.optim.SGD(model, lr=0.1), hb.optim.SGD(reference, lr=0.1)
    dense = torch.optim.SGD(model.parameters(), lr=0.1)
    owner = {"model": model, "dense optimizer": dense, "sparse optimizer": sparse}[who]
    model(random_batch(0)).backward()
    loss = model(random_batch(1)) if after_forward else None
    owner.zero_grad(set_to_none)
    (loss if after_forward else model(random_batch(1))).backward()
    model(random_batch(2)).backward()
    sparse.step()
    for seed in (1, 2):
        reference(random_batch(seed)).backward()
    of_reference.step()
    assert_same(snapshot(model), snapshot(reference))


def test_two_lookups_in_one_backward_both_count_after_zero_grad():
    tables = one_table(dim=1, **ZEROS)
    sparse = hb.optim.SGD(tables, lr=1.0)
    backward(tables, batch(a=[[1]]))
    tables.zero_grad()
    (tables(batch(a=[[2]])).values() + tables(batch(a=[[3]])).values()).backward()
    sparse.step()
    assert tables.table("a").read(ids(1, 2, 3)).flatten().tolist() == [0, -1, -1]


def test_the_dense_optimizer_may_step_and_clear_before_the_sparse_one_steps():
    model = Model()
    sparse, dense = hb.optim.SGD(model, lr=0.1), torch.optim.AdamW(model.parameters(), lr=0.1)
    model(batch(a=[[1]], b=[[2]])).backward()
    dense.step()
    dense.zero_grad()
    assert len(model.tables.table("a")) == 0
    sparse.step()
    assert model.tables.table("a").ids().tolist() == [1]


def test_each_backward_through_a_retained_graph_counts():
    tables = one_table(dim=1, **ZEROS)
    sparse = hb.optim.SGD(tables, lr=1.0)
    pooled = tables(batch(a=[[1]])).values()
    pooled.backward(retain_graph=True)
    (2 * pooled).backward()
    sparse.step()
    assert tables.table("a").read(ids(1)).item() == -3


def test_a_lookup_may_wait_for_its_backward_while_rows_come_and_go():
    tables = one_table(dim=1, **ZEROS)
    table, sparse = tables.table("a"), hb.optim.SGD(tables, lr=1.0)
    table.write(ids(1), torch.tensor([[10.0]]))
    waiting = tables(batch(a=[[1, 2, 3]])).values()
    table.erase(ids(1))
    tables(batch(a=[[4, 2]])).values().backward()
    sparse.step()
    waiting.backward()
    sparse.step()
    assert table.ids().tolist() == [1, 2, 3, 4]
    assert table.read(table.ids()).flatten().tolist() == [-1, -2, -1, -1]


def test_rows_written_or_erased_between_backward_and_step_are_found_again():
    tables = one_table(dim=1, **ZEROS)
    table, sparse = tables.table("a"), hb.optim.SGD(tables, lr=1.0)
    table.write(ids(1), torch.tensor([[10.0]]))
    tables(batch(a=[[1, 2]])).values().backward()
    table.erase(ids(1))
    table.write(ids(3, 2), torch.tensor([[30.0], [20.0]]))
    sparse.step()
    assert table.read(ids(1, 2, 3)).flatten().tolist() == [-1, 19, 30]


@pytest.mark.parametrize("before_backward", [False, True])
def test_the_caller_may_refill_its_buffers_before_the_step(before_backward):
    tables = one_table(dim=1, is_weighted=True, **ZEROS)
    sparse, gradient = hb.optim.SGD(tables, lr=1.0), torch.tensor([[1.0], [10.0]])
    features = batch(a=[[1, 2], [3]], weights=[1.0, 2.0, 3.0])
    pooled = tables(features).values()
    if not before_backward:
        pooled.backward(gradient)
        gradient.numpy()[:] = 0
    # NumPy leaves no version for autograd to notice.
    features.values().numpy()[:] = 7
    features.lengths().numpy()[:] = [0, 3]
    features.weights().numpy()[:] = 0
    if before_backward:
        pooled.backward(gradient)
    sparse.step()
    assert tables.table("a").ids().tolist() == [1, 2, 3]
    assert tables.table("a").read(ids(1, 2, 3)).flatten().tolist() == [-1, -2, -30]


def test_a_gradient_shared_with_a_dense_parameter_is_safe_from_changes_to_that_one():
    tables, bias = one_table(dim=2, **ZEROS), torch.zeros(2, requires_grad=True)
    sparse = hb.optim.SGD(tables, lr=1.0)
    ((tables(batch(a=[[1]])).values() + bias.view(1, 2)) * 3).sum().backward()
    bias.grad.mul_(100)
    sparse.step()
    assert tables.table("a").read(ids(1)).tolist() == [[-3, -3]]


@pytest.mark.parametrize("how", ["grad of the output", "grad of the weights", "grad of all", "inputs"])
def test_asking_autograd_for_other_gradients_leaves_none_in_the_tables(how):
    tables, weights = one_table(is_weighted=True), torch.ones(1, requires_grad=True)
    sparse = hb.optim.SGD(tables, lr=1.0)
    pooled = tables(batch(a=[[1]], weights=weights)).values()
    if how == "inputs":
        pooled.sum().backward(inputs=[weights])
    else:
        wanted = {"grad of the output": [pooled], "grad of the weights": [weights]}
        torch.autograd.grad(pooled.sum(), wanted.get(how, [weights, *tables.parameters()]), allow_unused=True)
    sparse.step()
    assert len(tables.table("a")) == 0
    train(tables, sparse, batch(a=[[2]], weights=[1.0]))
    assert tables.table("a").ids().tolist() == [2]


def test_an_overflow_spoils_only_its_own_rows(simd):
    tables = one_table()
    sparse = hb.optim.Adagrad(tables, lr=0.1)
    tables(batch(a=[[1], [2]])).values().backward(torch.tensor([[torch.inf] * 4, [1.0] * 4]))
    sparse.step()
    assert tables.table("a").read(ids(1, 2)).isfinite().all(1).tolist() == [False, True]


def test_training_a_table_with_no_optimizer_raises_and_names_it():
    tables = two_tables()
    sparse = hb.optim.SGD(tables, lr=0.1, tables=["a"])
    with pytest.raises(RuntimeError, match='"b"'):
        backward(tables, random_batch(0))
    sparse.step()
    assert len(tables.table("a")) == 0


def test_a_table_whose_optimizer_is_gone_raises():
    tables = one_table()
    hb.optim.SGD(tables, lr=0.1)
    gc.collect()
    with pytest.raises(RuntimeError, match="optimizer"):
        backward(tables, batch(a=[[1]]))


def test_a_copied_model_does_not_train_through_the_originals_optimizer():
    tables = one_table()
    sparse = hb.optim.SGD(tables, lr=0.1)
    with pytest.raises(RuntimeError, match="optimizer"):
        backward(copy.deepcopy(tables), batch(a=[[1]]))
    sparse.step()
    assert len(tables.table("a")) == 0


def test_a_frozen_table_acts_as_in_eval_and_needs_no_optimizer():
    tables = two_tables()
    tables.table("b").write(ids(1), torch.ones(1, 3))
    tables.table("b").requires_grad_(False)
    sparse, features = hb.optim.SGD(tables, lr=0.1, tables=["a"]), batch(a=[[1], [2]], b=[[1], [2]])
    train(tables, sparse, features)
    assert tables(features)["b"].tolist() == [[1, 1, 1], [0, 0, 0]]
    assert [len(tables.table(name)) for name in "ab"] == [2, 1]


def test_a_thawed_table_learns_only_from_later_lookups():
    tables = two_tables()
    sparse = hb.optim.Adam(tables, lr=0.1)
    tables.table("b").requires_grad_(False)
    train(tables, sparse, batch(a=[[1]], b=[[1]]))
    backward(tables, batch(a=[[2]], b=[[2]]))
    tables.table("b").requires_grad_(True)
    train(tables, sparse, batch(a=[[3]], b=[[3]]))
    assert tables.table("b").ids().tolist() == [3]


def test_freezing_the_module_freezes_its_tables():
    model = Model()
    model.tables.requires_grad_(False)
    model(random_batch(0)).backward()
    assert_same(model.tables(random_batch(0)).values(), torch.zeros(8, 7))
