"""Autocast, GradScaler and clipping by the joint norm."""

import pytest
import torch

import hashbag as hb
from tests.support import (
    OPTIMIZERS,
    Model,
    assert_close,
    assert_same,
    batch,
    ids,
    make_optimizer,
    one_table,
    randn,
    random_batch,
    snapshot,
    step_count,
)


def test_under_autocast_tables_get_the_gradient_that_a_dense_one_gets():
    tables, head = one_table(), torch.nn.Linear(4, 1)
    sparse, dense = hb.optim.SGD(tables, lr=1.0), randn(2, 4).requires_grad_()
    tables.table("a").write(ids(1, 2), dense.detach())
    with torch.autocast("cpu", dtype=torch.bfloat16):
        pooled = tables(batch(a=[[1], [2]])).values()
        loss = head(pooled).square().sum() + head(dense).square().sum()
    loss.backward()
    sparse.step()
    assert pooled.dtype == torch.float32
    assert_same(tables.table("a").read(ids(1, 2)), dense.detach() - dense.grad)


def run(name, scale=None, unscale=False, max_norm=None, clear="optimizers"):
    """Three steps of two micro-batches. The scale doubles at every step."""
    model = Model()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1), make_optimizer(name, model)]
    scaler = torch.amp.GradScaler("cpu", scale or 1.0, growth_interval=1, enabled=scale is not None)
    norms = []
    for step in range(3):
        for part in range(2):
            scaler.scale(model(random_batch(2 * step + part))).backward()
        for optimizer in optimizers if unscale else []:
            scaler.unscale_(optimizer)
        if max_norm:
            norms.append(hb.optim.clip_grad_norm_(model, max_norm))
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        for owner in optimizers if clear == "optimizers" else [model]:
            owner.zero_grad()
    return [norms, snapshot(model)]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("clear", ["optimizers", "model"])
def test_a_scaled_run_equals_the_unscaled_one(name, unscale, clear):
    assert_close(run(name, 1024.0, unscale, clear=clear), run(name))


def test_clipping_after_unscaling_equals_the_unscaled_run():
    assert_close(run("SGD", 1024.0, unscale=True, max_norm=0.1), run("SGD", max_norm=0.1))


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("overflow", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("clear", ["optimizer", "model"])
def test_an_overflow_skips_the_step_and_lowers_the_scale(simd, overflow, unscale, clear):
    def step(*lookups):
        for features, gradient in lookups:
            scaler.scale((tables(features).values() * gradient).sum()).backward()
        if unscale:
            scaler.unscale_(sparse)
        scaler.step(sparse)
        scaler.update()
        (sparse if clear == "optimizer" else tables).zero_grad()

    tables = one_table(dim=19, weight_init_min=0.0, weight_init_max=0.0)
    sparse, scaler = hb.optim.SGD(tables, lr=1.0), torch.amp.GradScaler("cpu", 1024.0)
    step((batch(a=[[1]]), torch.tensor([1.0] * 18 + [overflow])), (batch(a=[[2]]), 1.0))
    assert (len(tables.table("a")), step_count(sparse), scaler.get_scale()) == (0, 0, 512)
    step((batch(a=[[3]]), 1.0))
    assert tables.table("a").ids().tolist() == [3]
    assert_same(tables.table("a").read(ids(3)), -torch.ones(1, 19))


def test_a_scaler_accepts_a_step_in_which_one_collection_had_no_gradient():
    model = torch.nn.ModuleList([one_table(), one_table(name="b")])
    sparse, scaler = hb.optim.SGD(model, lr=1.0), torch.amp.GradScaler("cpu", 1024.0)
    before = model[1](batch(b=[[1]])).values()
    scaler.scale(before.sum()).backward()
    scaler.step(sparse)
    assert_same(model[1].table("b").read(ids(1)), before.detach() - 1)


class DenseModel(torch.nn.Module):
    """`Model` in plain torch, for ids below 30."""

    def __init__(self):
        super().__init__()
        self.a = torch.nn.EmbeddingBag.from_pretrained(randn(30, 4), freeze=False, mode="sum")
        self.b = torch.nn.EmbeddingBag.from_pretrained(randn(30, 3), freeze=False, mode="mean")
        self.head = Model().head

    def forward(self, features):
        parts = [
            getattr(self, key)(part.values(), part.offsets()[:-1]) for key, part in features.to_dict().items()
        ]
        return (self.head(torch.cat(parts, 1)) - 1).square().mean()


@pytest.mark.parametrize("max_norms", [[0.1], [1e6], [1.0, 0.1]], ids=["clips", "leaves alone", "twice"])
@pytest.mark.parametrize("lookups", [1, 3])
def test_clipping_equals_torchs_on_a_dense_model(simd, max_norms, lookups):
    model, reference = Model(), DenseModel()
    for name in "ab":
        model.tables.table(name).write(torch.arange(30), getattr(reference, name).weight.detach())
    optimizers = [hb.optim.SGD(model, lr=0.01)]
    optimizers += [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, reference)]
    for step in range(2):
        for seed in range(lookups):
            (model(random_batch(step + seed)) + reference(random_batch(step + seed))).backward()
        for max_norm in max_norms:
            norm = hb.optim.clip_grad_norm_(model, max_norm)
            assert_close(norm, torch.nn.utils.clip_grad_norm_(reference.parameters(), max_norm))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(snapshot(model.head), snapshot(reference.head))
    for name in "ab":
        assert_close(
            model.tables.table(name).read(torch.arange(30)), getattr(reference, name).weight.detach()
        )


def test_the_norm_is_that_of_summed_rows_and_measuring_it_inserts_nothing():
    tables = one_table(dim=1)
    sparse = hb.optim.SGD(tables, lr=1.0)
    tables(batch(a=[[1], [1], [2, 2]])).values().backward(torch.tensor([[5.0], [-2.0], [2.0]]))
    assert float(hb.optim.clip_grad_norm_(tables, 100.0)) == pytest.approx(5)
    assert len(tables.table("a")) == 0
    sparse.zero_grad()
    assert float(hb.optim.clip_grad_norm_(tables, 100.0)) == 0


def test_a_backward_after_clipping_is_added_unclipped():
    tables = one_table(dim=1, weight_init_min=0.0, weight_init_max=0.0)
    sparse = hb.optim.SGD(tables, lr=1.0)
    (10 * tables(batch(a=[[1]])).values()).backward()
    hb.optim.clip_grad_norm_(tables, 1.0)
    (10 * tables(batch(a=[[1]])).values()).backward()
    sparse.step()
    assert tables.table("a").read(ids(1)).item() == pytest.approx(-11)


@pytest.mark.parametrize("max_norm", [1e-3, 1.0])
def test_torchs_clipping_makes_the_step_raise_and_name_ours(max_norm):
    model = Model()
    sparse = hb.optim.SGD(model, lr=0.1)
    model(random_batch(0)).backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm) > max_norm
    with pytest.raises(RuntimeError, match=r"optim\.clip_grad_norm_"):
        sparse.step()
    assert len(model.tables.table("a")) == 0


def test_torchs_clipping_of_the_dense_part_alone_is_allowed():
    model = Model()
    sparse = hb.optim.SGD(model, lr=0.1)
    model(batch(a=[[1]], b=[[2]])).backward()
    torch.nn.utils.clip_grad_norm_(model.head.parameters(), 1e-3)
    sparse.step()
    assert len(model.tables.table("a")) == 1


def test_a_later_backward_does_not_hide_torchs_clipping():
    model = Model()
    sparse = hb.optim.SGD(model, lr=0.1)
    model(random_batch(0)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    model(random_batch(1)).backward()
    with pytest.raises(RuntimeError, match=r"optim\.clip_grad_norm_"):
        sparse.step()


def test_finite_scaled_gradients_whose_sum_overflows_never_reach_a_row(simd):
    tables = one_table()
    sparse, scaler = hb.optim.SGD(tables, lr=0.1), torch.amp.GradScaler("cpu", 2.0**127)
    scaler.scale(tables(batch(a=[[1, 1], [1]])).values().sum()).backward()
    scaler.step(sparse)
    assert tables.table("a").read(ids(1)).isfinite().all()
