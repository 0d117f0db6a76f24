"""bf16 and fp16 rows, against torch's own conversions and fp32 tables."""

import math

import pytest
import torch

import hashbag as hb
from tests.support import (
    OPTIMIZERS,
    assert_same,
    batch,
    make_optimizer,
    one_table,
    randn,
    random_batch,
    train,
)

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def singles(count):
    return hb.KeyedJaggedTensor(["a"], torch.arange(count), lengths=torch.ones(count, dtype=torch.int64))


def filled(rows, **config):
    tables = one_table(rows.shape[1], **config)
    tables.table("a").write(torch.arange(len(rows)), rows)
    return tables


def rows_of(tables):
    return tables.table("a").read(tables.table("a").ids())


def nudge(tables, optimizer, change):
    (tables(singles(len(tables.table("a")))).values() * -change).sum().backward()
    optimizer.step()


def neighbours(values, dtype):
    """The nearest numbers of `dtype` on either side."""
    nearest = values.to(dtype)
    below, above = (torch.nextafter(nearest, torch.tensor(end, dtype=dtype)) for end in (-math.inf, math.inf))
    return torch.where(nearest > values, below, nearest).float(), torch.where(
        nearest < values, above, nearest
    ).float()


def test_a_write_rounds_every_kind_of_number_as_torch_does(dtype, simd):
    exact = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    halfway = exact[:-1] / 2 + exact[1:] / 2
    bits = torch.randint(-(2**31), 2**31, (2**16,), generator=torch.Generator().manual_seed(0)).int()
    near = [(halfway.view(torch.int32) + step).view(torch.float32) for step in (-1, 1)]
    values = torch.cat(
        [exact, halfway, *near, bits.view(torch.float32), torch.tensor([65519.0, 65520.0, 1e9])]
    )
    rows = values.view(-1, 16)
    torch.testing.assert_close(
        rows_of(filled(rows, dtype=dtype)), rows.to(dtype).float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dim", [1, 3, 8, 16, 23, 64, 128, 300])
def test_lookups_are_those_of_an_fp32_table_with_the_rounded_rows(dtype, simd, dim):
    features = random_batch(dim, keys=["a"], samples=40, vocabulary=60)
    ours = filled(randn(30, dim), dtype=dtype, pooling="mean", is_weighted=True)
    initial = one_table(dim)(singles(60)).values().detach()
    plain = filled(
        torch.cat([randn(30, dim), initial[30:]]).to(dtype).float(), pooling="mean", is_weighted=True
    )
    results = []
    for tables in (ours, plain):
        _optimizer = hb.optim.SGD(tables)
        weights = randn(len(features.values())).requires_grad_()
        weighted = hb.KeyedJaggedTensor(["a"], features.values(), weights=weights, lengths=features.lengths())
        pooled = tables(weighted).values()
        pooled.square().sum().backward()
        results.append([pooled.detach(), weights.grad, tables.unpooled(features)["a"].values().detach()])
    assert_same(*results)
    assert ours.table("a").stats()["weight_bytes"] == 30 * dim * 2


@pytest.mark.parametrize("dim", [1, 16, 21])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_gives_a_neighbour_of_the_fp32_result_and_the_same_state(dtype, simd, name, dim):
    start = (randn(30, dim) * torch.logspace(-7, 2, 30)[:, None]).to(dtype).float()
    ours, plain = filled(start, dtype=dtype), filled(start)
    optimizers = [make_optimizer(name, tables, lr=1e-6, weight_decay=0.1) for tables in (ours, plain)]
    for tables, optimizer in zip((ours, plain), optimizers, strict=True):
        train(tables, optimizer, random_batch(0, keys=["a"], samples=30))
    below, above = neighbours(rows_of(plain), dtype)
    assert ((rows_of(ours) == below) | (rows_of(ours) == above)).all()
    assert not torch.equal(rows_of(ours), start)
    assert_same(*(optimizer.state_dict() for optimizer in optimizers))


@pytest.mark.parametrize("start", [1.25, -3.5, 1.25 * 2**-17])
def test_rounding_is_unbiased_over_rows_columns_and_steps(dtype, start):
    gap = float(neighbours(torch.tensor(start + abs(start) * 2**-20), dtype)[1]) - start
    tables = filled(torch.full((400, 250), start), dtype=dtype)
    nudge(tables, hb.optim.SGD(tables, lr=1), 0.3 * gap)
    moved = (rows_of(tables) - start) / gap
    assert set(moved.unique().tolist()) == {0, 1}
    assert float(moved.mean()) == pytest.approx(0.3, abs=0.01)
    assert (moved.mean(0) - 0.3).abs().max() < 0.1
    assert (moved.mean(1) - 0.3).abs().median() < 0.03

    one = filled(torch.full((1, 1), start), dtype=dtype)
    optimizer = hb.optim.SGD(one, lr=1)
    for _ in range(300):
        nudge(one, optimizer, 0.1 * gap)
    assert 12 < (float(rows_of(one)) - start) / gap < 48  # rounding to nearest would never move


def test_the_bits_depend_on_neither_threads_nor_instruction_set_nor_the_order_of_insertion(
    dtype, simd, set_threads
):
    def run(order):
        tables = one_table(24, dtype=dtype)
        tables.table("a").write(order, randn(5000, 24)[order])
        optimizer = hb.optim.SGD(tables, lr=0.01)
        train(tables, optimizer, *(random_batch(s, ["a"], 4000, vocabulary=6000) for s in range(3)))
        return tables.state_dict()

    set_threads(3)
    expected = run(torch.arange(5000))
    set_threads(1)
    hb._engine.use_simd("portable")
    assert_same(run(torch.arange(5000).flip(0)), expected)


def test_an_overflow_spoils_only_its_own_row(dtype, simd):
    tables = filled(torch.ones(3, 2), dtype=dtype)
    noisy_nan = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)
    nudge(tables, hb.optim.SGD(tables, lr=1), torch.tensor([[math.inf], [noisy_nan], [1]]))
    assert str(rows_of(tables)[:, 0].tolist()) == "[inf, nan, 2.0]"


def test_a_hash_size_table_starts_from_and_returns_to_the_rounded_initial_values(dtype):
    tables, initial = one_table(hash_size=5, dtype=dtype), rows_of(one_table(hash_size=5)).to(dtype).float()
    train(tables, hb.optim.SGD(tables, lr=0.1), batch(a=[[6]]))
    assert (rows_of(tables) != initial).any(1).tolist() == [False, True, False, False, False]
    tables.table("a").erase([1])
    assert_same(rows_of(tables), initial)


def test_data_type_is_another_name_for_dtype(dtype):
    named = hb.DataType.BF16 if dtype == torch.bfloat16 else hb.DataType.FP16
    assert_same(rows_of(filled(randn(3, 4), data_type=named)), randn(3, 4).to(dtype).float())
    with pytest.raises(ValueError, match="but data_type is"):
        one_table(data_type=named, dtype=torch.float32)
    with pytest.raises(ValueError, match="dtype must be one of"):
        one_table(dtype=torch.float64)
