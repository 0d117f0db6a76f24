"""Embedding tables for PyTorch that take raw 64-bit ids and train through fused kernels."""

# First, so that the engine shares the OpenMP runtime that torch loads.
import torch  # noqa: F401

from hashbag import optim
from hashbag._engine import ServingFileError, TableFullError, simd, simd_variants
from hashbag.checkpoint.compact import compact
from hashbag.checkpoint.contents import inspect, load_tables
from hashbag.checkpoint.errors import CheckpointError
from hashbag.checkpoint.load import load
from hashbag.checkpoint.save import save
from hashbag.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from hashbag.pipeline.prefetch import prefetch
from hashbag.ranks.distribute import dismiss, distribute
from hashbag.ranks.job import trainer_group
from hashbag.ranks.serve import serve
from hashbag.ranks.stats import stats
from hashbag.serving import export, load_vectors, open
from hashbag.tables.config import DataType, EmbeddingBagConfig, EmbeddingConfig, PoolingType
from hashbag.tables.handle import Table
from hashbag.tables.modules import EmbeddingBagCollection, EmbeddingCollection

__all__ = [
    "CheckpointError",
    "DataType",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "PoolingType",
    "ServingFileError",
    "Table",
    "TableFullError",
    "compact",
    "dismiss",
    "distribute",
    "export",
    "inspect",
    "load",
    "load_tables",
    "load_vectors",
    "open",
    "optim",
    "prefetch",
    "save",
    "serve",
    "simd",
    "simd_variants",
    "stats",
    "trainer_group",
]
