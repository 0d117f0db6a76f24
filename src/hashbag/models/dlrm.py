"""DLRM: a bottom MLP, the dot product of every pair of vectors, and a top MLP."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

import hashbag as hb
from hashbag.models.interaction import DotInteraction


class DLRM(nn.Module):
    """Gives one logit a sample. The default layers are those commonly used on the Criteo Kaggle set.

    `bottom` and `top` are the widths of the hidden layers. The bottom MLP ends in the tables' dimension,
    which they must share, and the top MLP ends in the logit.
    """

    def __init__(
        self,
        tables: hb.EmbeddingBagCollection,
        dense_features: int,
        bottom: Sequence[int] = (512, 256, 64),
        top: Sequence[int] = (512, 256),
    ) -> None:
        super().__init__()
        configs = tables.embedding_bag_configs()
        dims = sorted({config.embedding_dim for config in configs})
        if len(dims) != 1:
            raise ValueError(f"DLRM needs tables of one dimension, but they have {dims}")
        self.dim = dims[0]
        self.vectors = 1 + sum(len(config.feature_names) or 1 for config in configs)
        self.tables = tables
        self.bottom = _mlp(dense_features, *bottom, self.dim)
        self.interaction = DotInteraction(self.vectors)
        self.top = _mlp(self.dim + len(self.interaction.pairs), *top, 1)[:-1]

    def forward(self, dense: torch.Tensor, sparse: hb.KeyedJaggedTensor) -> torch.Tensor:
        summary = self.bottom(dense)
        vectors = torch.cat([summary, self.tables(sparse).values()], dim=1)
        products = self.interaction(vectors.unflatten(1, (self.vectors, self.dim)))
        logits: torch.Tensor = self.top(torch.cat([summary, products], dim=1))
        return logits.squeeze(1)


def _mlp(*widths: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layers.extend([nn.Linear(inputs, outputs), nn.ReLU(inplace=True)])
    return layers
