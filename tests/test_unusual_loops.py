"""Training loops that are legal but rare, and that must give the usual result or an error."""

import math

import pytest
import torch

import hashbag as hb
from tests.support import (
    Model,
    assert_close,
    assert_same,
    backward,
    batch,
    one_table,
    snapshot,
    train,
    two_tables,
)

FIRST, SECOND = batch(a=[[1]], b=[[1]]), batch(a=[[2]], b=[[2]])


@pytest.mark.parametrize("spoiled", ["dense", "tables"])
def test_clipping_does_not_spread_an_overflow_to_the_optimizer_that_steps(spoiled):
    model = Model()
    optimizers = hb.optim.SGD(model, lr=1), torch.optim.SGD(model.parameters(), lr=1)
    model(FIRST).backward()
    optimizers[0].step()
    model.zero_grad()
    before = snapshot(model)

    scaler = torch.amp.GradScaler("cpu")
    victim = model.head.bias if spoiled == "dense" else model.tables(FIRST).values()
    scaler.scale(model(FIRST) + victim.sum() * math.nan).backward()
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    assert hb.optim.clip_grad_norm_(model, 1.0).isnan()
    for optimizer in optimizers:
        scaler.step(optimizer)
    assert_same(snapshot(model), before)


def test_an_abandoned_optimizer_does_not_change_the_unscaled_norm():
    tables = one_table(dim=4)
    abandoned = [hb.optim.Adam(tables) for _ in range(30)]
    sparse, scaler = hb.optim.SGD(tables), torch.amp.GradScaler("cpu")
    scaler.scale(tables(batch(a=[[1]])).values().sum()).backward()
    scaler.unscale_(sparse)
    assert hb.optim.clip_grad_norm_(tables, 100).item() == pytest.approx(2)
    del abandoned


def test_a_step_that_is_retried_under_a_scaler_is_unscaled_once():
    tables = one_table(dim=1, max_rows=1, weight_init_min=0, weight_init_max=0)
    tables.table("a").write([9], [[0.0]])
    sparse, scaler = hb.optim.SGD(tables, lr=1), torch.amp.GradScaler("cpu")
    scaler.scale(tables(batch(a=[[1]])).values().sum()).backward()
    with pytest.raises(hb.TableFullError):
        scaler.step(sparse)
    tables.table("a").erase([9])
    scaler.step(sparse)
    assert tables.table("a").read([1]).item() == -1


def test_a_gradient_of_zeros_that_has_no_memory_is_a_gradient_of_zeros():
    tables = two_tables()
    sparse = hb.optim.SGD(tables, lr=1)
    pooled = tables(FIRST).values()
    pooled.sgn().sum().backward()
    sparse.step()
    assert_same(tables.eval()(FIRST).values(), pooled.detach())


def test_replacing_the_gradients_between_micro_batches_loses_none():
    model = Model()
    sparse = hb.optim.SGD(model)
    for features in (FIRST, SECOND):
        model(features).backward()
        for parameter in model.parameters():
            parameter.grad = parameter.grad.nan_to_num()
    sparse.step()
    assert model.tables.table("a").ids().tolist() == [1, 2]


def test_dividing_the_gradients_out_of_place_raises():
    model = Model()
    sparse = hb.optim.SGD(model)
    model(FIRST).backward()
    for parameter in model.parameters():
        parameter.grad = parameter.grad / 8
    with pytest.raises(RuntimeError, match="were scaled"):
        sparse.step()


@pytest.mark.filterwarnings("ignore")
def test_training_under_compiled_autograd_raises():
    model = Model()
    sparse = hb.optim.SGD(model)
    with (
        torch._dynamo.config.patch(compiled_autograd=True),
        pytest.raises(RuntimeError, match="compiled autograd"),
    ):
        torch.compile(lambda features: model(features).backward(), backend="eager")(FIRST)
    torch._dynamo.reset()
    sparse.step()
    assert len(model.tables.table("a")) == 0


def test_the_model_thaws_a_collection_that_was_frozen_on_its_own():
    model = Model()
    sparse = hb.optim.SGD(model)
    model.tables.requires_grad_(False)
    model.requires_grad_(True)
    train(model.tables, sparse, FIRST)
    assert len(model.tables.table("a")) == 1


def test_sharing_tables_between_processes_raises():
    with pytest.raises(RuntimeError, match="between processes"):
        Model().share_memory()


def test_a_subclass_saves_loads_and_converts_its_own_parameters():
    class Scaled(hb.EmbeddingBagCollection):
        def __init__(self):
            super().__init__([hb.EmbeddingBagConfig(name="a", embedding_dim=2)])
            self.gain = torch.nn.Parameter(torch.randn(2))
            self.head = torch.nn.Linear(2, 1)

    saved, loaded = Scaled(), Scaled()
    saved.table("a").write([5], [[1.0, 2.0]])
    loaded.load_state_dict(saved.state_dict())
    assert_close(loaded.gain, saved.gain)
    assert_same(snapshot(loaded), snapshot(saved))
    assert (loaded.double().gain.dtype, loaded.sentinel.dtype) == (torch.float64, torch.float32)


def test_a_loss_that_is_kept_does_not_allow_a_second_backward_pass():
    tables = one_table()
    sparse = hb.optim.SGD(tables)
    loss = tables(batch(a=[[1]])).values().sum()
    loss.backward()
    sparse.step()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_the_profiler_shows_the_step():
    tables = one_table()
    sparse = hb.optim.Adam(tables)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        backward(tables, batch(a=[[1]]))
        sparse.step()
    assert [event.name for event in profile.events()].count("Optimizer.step#Adam.step") == 1
