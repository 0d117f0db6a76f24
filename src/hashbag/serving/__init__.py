"""Frozen tables for serving, and vectors in Parquet files."""

from hashbag.serving.exporting import export
from hashbag.serving.frozen import FrozenEmbeddingBagCollection, FrozenEmbeddingCollection, FrozenTable, open
from hashbag.serving.pretrained import load_vectors

__all__ = [
    "FrozenEmbeddingBagCollection",
    "FrozenEmbeddingCollection",
    "FrozenTable",
    "export",
    "load_vectors",
    "open",
]
