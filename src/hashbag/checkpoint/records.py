"""The records of a version-1 manifest. Their field names are the format's."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from hashbag.checkpoint.errors import CheckpointError
from hashbag.tables.config import DTYPES, EmbeddingBagConfig, TableSpec

Algorithm = Literal["sgd", "adagrad", "rowwise_adagrad", "adam", "rowwise_adam"]


@dataclass
class Part:
    """One safetensors file."""

    file: str
    bytes: int
    crc32: int
    rows: int
    """Or the number of tensors, in a part of dense state."""
    shard: str | None
    """Which share of the ids it is confined to, as in "hash 1/4"."""


@dataclass
class Layer:
    """What one save wrote of a table. A table's first layer has all its rows of that time."""

    link: str
    erased: list[Part]
    rows: list[Part]


@dataclass
class Config:
    embedding_dim: int
    feature_names: list[str]
    pooling: Literal["sum", "mean"]
    weight_init_min: float
    weight_init_max: float
    hash_size: int | None
    max_rows: int | None
    placement: Literal["host", "remote"]
    dtype: Literal["fp32", "bf16", "fp16"]
    admit_after: int | None
    evict: Literal["lru", "lfu"] | None
    ttl_steps: int | None

    @classmethod
    def of(cls, spec: TableSpec) -> "Config":
        values: dict[str, Any] = spec.by_public_name() | {
            "feature_names": list(spec.features),
            "placement": "remote" if spec.remote else "host",
        }
        return cls(**{f.name: values[f.name] for f in dataclasses.fields(cls)})

    def public(self, name: str) -> EmbeddingBagConfig:
        fields: dict[str, Any] = vars(self) | {"dtype": DTYPES[self.dtype]}
        return EmbeddingBagConfig(name=name, **fields)


@dataclass
class TableOptimizerEntry:
    algorithm: Algorithm
    step: int
    width: int
    """Of its state, in numbers a row."""
    group: Any
    """The table's parameter group, as a tree."""


@dataclass
class Layout:
    """The columns of a table's parts."""

    dim: int
    dtype: str
    uses: bool
    widths: list[int]

    @classmethod
    def of(cls, config: Config, widths: list[int]) -> "Layout":
        uses = config.evict is not None or config.ttl_steps is not None
        return cls(config.embedding_dim, config.dtype, uses, widths)


@dataclass
class TableEntry:
    name: str
    config: Config
    seed: int
    steps: int
    rows: int
    optimizers: list[TableOptimizerEntry]
    layers: list[Layer]
    counts: list[Part]

    def layout(self) -> Layout:
        return Layout.of(self.config, [optimizer.width for optimizer in self.optimizers])

    def parts(self) -> list[Part]:
        return [part for layer in self.layers for part in (*layer.erased, *layer.rows)] + self.counts

    def miscounted(self, rows: int) -> CheckpointError:
        return CheckpointError(
            f'table "{self.name}" has {rows} rows in its parts, but {self.rows} in the manifest'
        )


@dataclass
class CollectionEntry:
    module: str
    kind: Literal["EmbeddingBagCollection", "EmbeddingCollection"]
    is_weighted: bool
    need_indices: bool
    tables: list[str]


@dataclass
class Link:
    id: str
    kind: Literal["full", "incremental"]
    time: str


@dataclass
class Piece:
    """A tensor of a part, which is a tensor of the dense state or a run of its elements."""

    name: str
    dtype: str
    shape: list[int]


@dataclass
class DensePart:
    part: Part
    pieces: list[Piece]


@dataclass
class OptimizerEntry:
    """A torch optimizer, or anything else with a state dict."""

    kind: str
    state: Any


@dataclass
class Manifest:
    chain: list[Link]
    collections: list[CollectionEntry]
    tables: list[TableEntry]
    dense: Any
    optimizers: list[OptimizerEntry]
    extra: Any
    dense_parts: list[DensePart]

    def parts(self) -> Iterator[Part]:
        for table in self.tables:
            yield from table.parts()
        for dense in self.dense_parts:
            yield dense.part
