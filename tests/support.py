"""Small batches, models and comparisons that the engine's tests share."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import torch

import hashbag as hb

OPTIMIZERS = ["SGD", "Adagrad", "RowwiseAdagrad", "Adam", "RowwiseAdam"]
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
EXTREME_IDS = [INT64_MIN, -2, -1, 0, INT64_MAX]


def ids(*values):
    return torch.tensor(values, dtype=torch.int64)


def batch(weights=None, **features):
    """`batch(a=[[1, 2], []])` is two samples of feature "a". Weights are flat, in the order of the ids."""
    bags = [bag for feature in features.values() for bag in feature]
    return hb.KeyedJaggedTensor(
        keys=list(features),
        values=ids(*(value for bag in bags for value in bag)),
        lengths=torch.tensor([len(bag) for bag in bags], dtype=torch.int64),
        weights=None if weights is None else torch.as_tensor(weights),
    )


def random_batch(seed, keys=("a", "b"), samples=8, vocabulary=30):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(0, 5, (len(keys) * samples,), generator=generator)
    values = torch.randint(0, vocabulary, (int(lengths.sum()),), generator=generator)
    return hb.KeyedJaggedTensor(keys=list(keys), values=values, lengths=lengths)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def one_table(dim=4, seed=0, is_weighted=False, name="a", **config):
    configs = [hb.EmbeddingBagConfig(name=name, embedding_dim=dim, **config)]
    return hb.EmbeddingBagCollection(tables=configs, is_weighted=is_weighted, seed=seed)


def two_tables(seed=0, **config_of_b):
    """Table "a" has 4 columns and table "b" has 3."""
    configs = [
        hb.EmbeddingBagConfig(name="a", embedding_dim=4),
        hb.EmbeddingBagConfig(name="b", embedding_dim=3, **config_of_b),
    ]
    return hb.EmbeddingBagCollection(tables=configs, seed=seed)


def make_optimizer(name, model, lr=0.1, **options):
    return getattr(hb.optim, name)(model, lr=lr, **options)


def initial_rows(row_ids, dim=4, **table):
    """What a training lookup reads from a new table."""
    lengths = torch.ones(len(row_ids), dtype=torch.int64)
    features = hb.KeyedJaggedTensor([table.get("name", "a")], row_ids, lengths=lengths)
    return one_table(dim, **table)(features).values().detach()


def backward(tables, features):
    """Leaves a gradient that differs between columns and follows the rows' values."""
    pooled = tables(features).values()
    (pooled - torch.linspace(1, 2, pooled.shape[1])).square().sum().backward()


def train(tables, optimizer, *batches):
    for features in batches:
        backward(tables, features)
        optimizer.step()
        optimizer.zero_grad()


class Model(torch.nn.Module):
    """Two tables under a linear layer. Calling it gives the loss."""

    def __init__(self):
        super().__init__()
        self.tables = two_tables(pooling="mean")
        self.head = torch.nn.Linear(7, 1)
        with torch.no_grad():
            self.head.weight.copy_(randn(1, 7))
            self.head.bias.zero_()

    def forward(self, features):
        return (self.head(self.tables(features).values()).float() - 1).square().mean()


def snapshot(*owners):
    """Copies of the state of modules and optimizers."""
    return [copy.deepcopy(owner.state_dict()) for owner in owners]


def assert_same(actual, expected, tolerance=0.0):
    """Compares nested containers of tensors and plain values, exactly unless a tolerance is given."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key], tolerance)
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, tolerance)
    elif isinstance(expected, torch.Tensor):
        tolerance = tolerance if expected.is_floating_point() else 0
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        assert actual == expected


def assert_close(actual, expected):
    assert_same(actual, expected, tolerance=2e-6)


def step_count(optimizer, group=0):
    return int(optimizer.state_dict()["state"].get(group, {}).get("step", 0))


def run_python(*arguments, **environment):
    """Runs a fresh interpreter in the project's root."""
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parent.parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
