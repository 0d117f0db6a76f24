"""Outputs, gradients and rows agree with the float64 oracle."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.comparison import Comparison
from tests.oracle import Rule, Spec
from tests.support import EXTREME_IDS, INT64_MAX, INT64_MIN, OPTIMIZERS, ids, randn, random_batch

# Below, at and above every vector width and unrolling factor.
DIMS = [1, 2, 3, 4, 7, 8, 15, 16, 17, 24, 31, 32, 33, 48, 64, 96, 128, 129, 256, 512, 1000, 8191, 8192]
KINDS = ["pooled", "weighted", "unpooled", "sequence"]
KEYS = ["x", "y", "z"]


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    """The oracle makes thousands of tiny calls, and on a busy machine each would wait for a second core."""
    set_threads(1)


@st.composite
def specs(draw):
    """Up to four tables, which share three features in any way."""
    return [
        Spec(
            name=f"t{index}",
            dim=draw(st.sampled_from(DIMS[:-2])),
            features=tuple(draw(st.lists(st.sampled_from(KEYS), min_size=1, max_size=3, unique=True))),
            pooling=draw(st.sampled_from(["sum", "mean"])),
            hash_size=draw(st.sampled_from([None, None, None, 1, 7, 64])),
        )
        for index in range(draw(st.integers(1, 4)))
    ]


def rules(name):
    return st.builds(
        Rule,
        name=st.just(name),
        lr=st.sampled_from([0.01, 0.5]),
        weight_decay=st.sampled_from([0.0, 0.3]),
        eps=st.sampled_from([None, 0.1]),
        betas=st.sampled_from([(0.9, 0.999), (0.5, 0.7), (0.0, 0.0)]),
        initial_accumulator_value=st.sampled_from([0.0, 0.5] if name.endswith("Adagrad") else [0.0]),
    )


def draw_lookup(draw, universe):
    keys = draw(st.permutations([*KEYS, "unused"]))
    samples = draw(st.sampled_from([5, 1, 2, 33, 0]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    bounds = st.sampled_from([(0, 4), (1, 1), (3, 3), (0, 2), (0, 20), (0, 0)])
    ranges = [draw(bounds) for _ in keys] if draw(st.booleans()) else [draw(bounds)] * len(keys)
    lengths = torch.cat([torch.randint(a, b + 1, (samples,), generator=generator) for a, b in ranges])
    values = universe[torch.randint(len(universe), (int(lengths.sum()),), generator=generator)]
    return keys, values, lengths.to(draw(st.sampled_from([torch.int64, torch.int32]))), draw(st.booleans())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@settings(max_examples=30)
@given(data=st.data())
def test_any_collection_trains_as_the_oracle_does(simd, optimizer, data):
    draw = data.draw
    any_id = st.one_of(st.integers(INT64_MIN, INT64_MAX), st.integers(-9, 9), st.sampled_from(EXTREME_IDS))
    universe = ids(*draw(st.lists(any_id, min_size=1, max_size=40)))
    both = Comparison(draw(specs()), draw(rules(optimizer)), universe, draw(st.sampled_from(KINDS)))
    for lookups in draw(st.lists(st.integers(1, 2), min_size=2, max_size=3)):
        for _ in range(lookups):
            both.lookup(*draw_lookup(draw, universe))
        both.step()
    both.tables.eval()
    both.lookup(*draw_lookup(draw, universe))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kind", KINDS[:3])
def test_tables_of_every_width_each_equal_their_own_reference(simd, optimizer, kind):
    tables = [Spec(f"t{dim}", dim, ("a",), ["sum", "mean"][i % 2]) for i, dim in enumerate(DIMS)]
    both = Comparison(tables, Rule(optimizer, lr=0.1, weight_decay=0.1), torch.arange(10), kind)
    for seed in range(3):
        features = random_batch(seed, ["a"], samples=5, vocabulary=10)
        both.lookup(["a"], features.values(), features.lengths())
        both.step()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_pooled_and_unpooled_lookups_of_one_table_make_one_update(optimizer):
    both = Comparison([Spec("a", 5, ("a",), "mean")], Rule(optimizer, lr=0.1), torch.arange(10))
    for step in range(3):
        for seed, both.kind in enumerate(["pooled", "unpooled", "pooled"]):
            features = random_batch(3 * step + seed, ["a"], vocabulary=10)
            both.lookup(["a"], features.values(), features.lengths())
        both.step()


@pytest.mark.parametrize(
    ("rule", "reference", "options"),
    [
        (Rule("SGD", 0.1), torch.optim.SGD, {}),
        (Rule("Adagrad", 0.1), torch.optim.Adagrad, {}),
        (Rule("Adam", 0.1), torch.optim.Adam, {}),
        (Rule("Adam", 0.1, weight_decay=0.2), torch.optim.AdamW, {"weight_decay": 0.2}),
    ],
)
def test_the_oracle_follows_torch_where_every_row_is_touched(rule, reference, options):
    w = randn(3, 4).double()
    m, v, parameter = torch.zeros_like(w), torch.zeros_like(w), w.clone()
    optimizer = reference([parameter], lr=0.1, **options)
    for step in range(1, 4):
        parameter.grad = randn(3, 4, seed=step).double()
        w, m, v = rule.apply(w, m, v, parameter.grad, step)
        optimizer.step()
    torch.testing.assert_close(w, parameter, rtol=1e-12, atol=1e-12)
