"""The optimizers as torch.optim.Optimizers: groups, schedulers and who owns the state."""

import pytest
import torch
from torch.optim import lr_scheduler

import hashbag as hb
from tests.support import (
    OPTIMIZERS,
    Model,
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


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_has_a_group_for_each_table_of_a_module(name):
    model = torch.nn.ModuleList([Model(), one_table(name="c")])
    sparse = make_optimizer(name, model, lr=0.25)
    assert isinstance(sparse, torch.optim.Optimizer)
    assert [(group["lr"], group["weight_decay"]) for group in sparse.param_groups] == [(0.25, 0)] * 3


def test_each_group_has_its_own_learning_rate():
    tables = two_tables()
    sparse = hb.optim.SGD(tables, lr=1.0)
    sparse.param_groups[1]["lr"] = 0.25
    before = tables(batch(a=[[1]], b=[[1]])).values()
    before.sum().backward()
    sparse.step()
    assert_same(tables(batch(a=[[1]], b=[[1]])).values(), before - torch.tensor([1.0] * 4 + [0.25] * 3))


def test_two_optimizers_may_share_out_a_collections_tables():
    def run(choices):
        tables = two_tables()
        optimizers = [make_optimizer(name, tables, tables=names) for name, names in choices.items()]
        for seed in range(3):
            tables(random_batch(seed)).values().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return [tables.table(name).read(torch.arange(30)) for name in "ab"]

    expected = [run({"SGD": None})[0], run({"Adam": None})[1]]
    assert_same(run({"SGD": ["a"], "Adam": ["b"]}), expected)


def test_the_step_count_is_the_optimizers_and_not_a_tables():
    model = torch.nn.ModuleList([one_table(), one_table(name="b")])
    sparse = hb.optim.Adam(model, lr=0.1)
    train(model[1], sparse, batch(b=[[1]]), batch(b=[[2]]))
    assert [step_count(sparse, group) for group in (0, 1)] == [2, 2]


def test_a_collection_held_twice_is_updated_once():
    tables = one_table(dim=1, weight_init_min=0.0, weight_init_max=0.0)
    sparse = hb.optim.SGD(torch.nn.ModuleList([tables, torch.nn.Sequential(tables)]), lr=1.0)
    tables(batch(a=[[1]])).values().backward()
    sparse.step()
    assert (len(sparse.param_groups), tables.table("a").read(ids(1)).item()) == (1, -1)


@pytest.mark.parametrize("first", ["Adagrad", "Adam"])
@pytest.mark.parametrize("second", OPTIMIZERS)
def test_a_new_optimizer_starts_fresh(first, second):
    tables, reference = two_tables(hash_size=7), two_tables(hash_size=7)
    train(tables, make_optimizer(first, tables), random_batch(0), random_batch(1))
    reference.load_state_dict(tables.state_dict())
    for each in (tables, reference):
        train(each, make_optimizer(second, each), random_batch(2), random_batch(3))
    assert_same(snapshot(tables), snapshot(reference))


def test_a_step_runs_its_closure_and_returns_the_loss():
    model = Model()
    sparse, losses = hb.optim.SGD(model, lr=0.1), []

    def closure():
        losses.append(model(batch(a=[[1]], b=[[2]])))
        losses[-1].backward()
        return losses[-1]

    assert sparse.step(closure) is losses[0]
    assert model.tables.table("b").ids().tolist() == [2]


def test_step_hooks_run_around_the_update():
    tables, sizes = one_table(), []
    sparse = hb.optim.SGD(tables, lr=0.1)
    sparse.register_step_pre_hook(lambda *_: sizes.append(len(tables.table("a"))))
    sparse.register_step_post_hook(lambda *_: sizes.append(len(tables.table("a"))))
    train(tables, sparse, batch(a=[[1]]))
    assert sizes == [0, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2, gamma=0.1),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 4),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=10),
    ],
    ids=["step", "warm-up from zero", "cosine", "one cycle, which also moves beta"],
)
def test_a_scheduler_drives_a_table_as_it_does_a_dense_parameter(schedule):
    tables, dense = one_table(dim=2), torch.ones(1, 2, requires_grad=True)
    tables.table("a").write(ids(1), dense.detach())
    optimizers = [hb.optim.Adam(tables, lr=0.1), torch.optim.Adam([dense], lr=0.1)]
    schedulers = [schedule(optimizer) for optimizer in optimizers]
    for _ in range(5):
        (tables(batch(a=[[1]])).values().square() + dense.square()).sum().backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    assert_same(tables.table("a").read(ids(1)), dense.detach(), tolerance=1e-5)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("SGD", "lr", -0.1),
        ("SGD", "lr", float("nan")),
        ("SGD", "weight_decay", -1.0),
        ("Adagrad", "eps", -1.0),
        ("RowwiseAdagrad", "initial_accumulator_value", -1.0),
        ("Adam", "betas", (1.0, 0.9)),
        ("RowwiseAdam", "betas", (0.9, -0.1)),
    ],
)
def test_a_senseless_option_is_refused_by_name(name, option, value):
    with pytest.raises(ValueError, match=option.removesuffix("betas") or "beta"):
        make_optimizer(name, one_table(), **{option: value})


def test_a_refused_optimizer_leaves_the_tables_with_the_one_they_had():
    tables = one_table()
    sparse = hb.optim.SGD(tables, lr=0.1)
    backward(tables, batch(a=[[1]]))
    with pytest.raises(ValueError, match="missing"):
        hb.optim.Adam(tables, lr=0.1, tables=["a", "missing"])
    sparse.step()
    assert len(tables.table("a")) == 1


def test_a_module_with_no_tables_is_refused():
    with pytest.raises(ValueError, match=r"table|ollection"):
        hb.optim.SGD(torch.nn.Linear(1, 1), lr=0.1)


def test_parameters_in_place_of_a_module_are_refused():
    with pytest.raises(TypeError, match=r"odule|model"):
        hb.optim.SGD(one_table().parameters(), lr=0.1)


def test_two_tables_of_one_name_in_a_model_are_refused():
    with pytest.raises(ValueError, match='"a"'):
        hb.optim.SGD(torch.nn.ModuleList([one_table(), one_table()]), lr=0.1)


@pytest.mark.parametrize("lr", [float("nan"), float("inf")])
def test_a_senseless_rate_set_later_is_refused_before_any_table_changes(lr):
    tables = two_tables()
    sparse = hb.optim.SGD(tables, lr=0.1)
    sparse.param_groups[1]["lr"] = lr
    with pytest.raises(ValueError, match="lr"):
        train(tables, sparse, random_batch(0))
    assert len(tables.table("a")) == 0
