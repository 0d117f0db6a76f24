"""Recommendation models, as plain `nn.Module`s over an `EmbeddingBagCollection`."""

from hashbag.models.dlrm import DLRM

__all__ = ["DLRM"]
