"""A small model with every kind of table, and batches that can be cut by rank or joined."""

from dataclasses import dataclass

import torch

import hashbag as hb
from tests.oracle import Spec
from tests.support import EXTREME_IDS, ids

# Two features share "item"; the feature "item" reads two tables.
SPECS = [
    Spec("user", 8, ("user",)),
    Spec("item", 5, ("item", "history"), "mean"),
    Spec("tag", 1, ("tag", "item")),
    Spec("bucket", 17, ("bucket",), "mean", hash_size=7),
]
NAMES = [spec.name for spec in SPECS]
WIDTH = sum(spec.dim * len(spec.features) for spec in SPECS)
LONGEST_BAG = {"history": 9, "extra": 2, "user": 1, "tag": 3, "item": 2, "bucket": 4}
UNIVERSE = torch.cat([ids(*EXTREME_IDS), torch.arange(1, 60) * 0x1E3779B97F4A7C15])
SAMPLES = 6
SEED = 11


def config(spec, kind=hb.EmbeddingBagConfig, **fields):
    if kind is hb.EmbeddingBagConfig:
        fields["pooling"] = spec.pooling
    return kind(
        name=spec.name,
        embedding_dim=spec.dim,
        feature_names=list(spec.features),
        hash_size=spec.hash_size,
        weight_init_min=-0.5,
        weight_init_max=0.5,
        **fields,
    )


@dataclass
class Batch:
    features: hb.KeyedJaggedTensor
    dense: torch.Tensor
    labels: torch.Tensor


def make_batch(rank, step, samples=SAMPLES):
    """Its ids are the extreme ones and a window that slides, so that steps share some and bring new ones."""
    generator = torch.Generator().manual_seed(1000 * rank + step)
    lengths = torch.cat([torch.randint(n + 1, (samples,), generator=generator) for n in LONGEST_BAG.values()])
    choice = torch.cat([UNIVERSE[:5], UNIVERSE[5:].roll(-4 * step)[:20]])
    values = choice[torch.randint(len(choice), (int(lengths.sum()),), generator=generator)]
    weights = torch.rand(len(values), generator=generator) * 2 - 0.5
    return Batch(
        hb.KeyedJaggedTensor(list(LONGEST_BAG), values, weights, lengths),
        torch.randn(samples, 3, generator=generator),
        torch.randn(samples, generator=generator),
    )


def join(batches):
    bags = [batch.features[key] for key in LONGEST_BAG for batch in batches]
    return Batch(
        hb.KeyedJaggedTensor(
            list(LONGEST_BAG),
            torch.cat([bag.values() for bag in bags]),
            torch.cat([bag.weights() for bag in bags]),
            torch.cat([bag.lengths() for bag in bags]),
        ),
        torch.cat([batch.dense for batch in batches]),
        torch.cat([batch.labels for batch in batches]),
    )


class Model(torch.nn.Module):
    """Gives each sample's prediction. Its dense layers start from torch's global seed."""

    def __init__(self, tables):
        super().__init__()
        self.bottom = torch.nn.Linear(3, 2)
        self.head = torch.nn.Linear(2 + WIDTH, 1)
        self.tables = tables

    def embed(self, features):
        return self.tables(features).values()

    def predict(self, embedded, dense):
        return self.head(torch.cat([self.bottom(dense), embedded], 1).tanh()).squeeze(1)

    def forward(self, batch):
        return self.predict(self.embed(batch.features), batch.dense)


def optimizers(model, name="RowwiseAdagrad", **options):
    """One for the tables and one for the rest.

    The large epsilon makes an update follow the gradient's size, so that a wrong average over ranks shows,
    and keeps it from magnifying the rounding of a gradient near zero.
    """
    defaults = {"lr": 0.1} if name == "SGD" else {"lr": 0.1, "eps": 0.05}
    sparse = getattr(hb.optim, name)(model, **(defaults | options))
    return [sparse, torch.optim.SGD(model.parameters(), lr=0.05)]


def step(optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
