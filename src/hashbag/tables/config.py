"""Table configurations, ours and TorchRec's, and their translation for the engine."""

import dataclasses
import enum
import functools
import operator
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hashbag import _engine

DEFAULT_INIT_BOUND = 0.01
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The fields of a TableSpec that a configuration names differently.
_PUBLIC_NAMES = {
    "dim": "embedding_dim",
    "features": "feature_names",
    "init_min": "weight_init_min",
    "init_max": "weight_init_max",
}


class PoolingType(str, enum.Enum):
    SUM = "sum"
    MEAN = "mean"


class DataType(enum.Enum):
    """TorchRec's way to give a table's `dtype`."""

    FP32 = "FP32"
    FP16 = "FP16"
    BF16 = "BF16"


@dataclasses.dataclass
class EmbeddingConfig:
    """One table. `name` and `embedding_dim` are required; the fields are in TorchRec's order."""

    num_embeddings: int | None = None
    embedding_dim: int = 0
    name: str = ""
    data_type: DataType = DataType.FP32
    feature_names: list[str] = dataclasses.field(default_factory=list)
    weight_init_max: float | None = None
    weight_init_min: float | None = None
    _: dataclasses.KW_ONLY
    init_fn: Callable[[torch.Tensor], Any] | None = None
    hash_size: int | None = None
    max_rows: int | None = None
    placement: str | None = None
    dtype: torch.dtype | None = None
    admit_after: int | None = None
    evict: str | None = None
    ttl_steps: int | None = None

    def get_weight_init_max(self) -> float:
        return DEFAULT_INIT_BOUND if self.weight_init_max is None else self.weight_init_max

    def get_weight_init_min(self) -> float:
        return -DEFAULT_INIT_BOUND if self.weight_init_min is None else self.weight_init_min

    def num_features(self) -> int:
        return len(self.feature_names) or 1


@dataclasses.dataclass
class EmbeddingBagConfig(EmbeddingConfig):
    """One table whose bags are pooled by `"sum"` or `"mean"`."""

    pooling: PoolingType | str = dataclasses.field(default=PoolingType.SUM, kw_only=True)


class TableSpec(NamedTuple):
    """A configuration as plain, checked values."""

    name: str
    dim: int
    features: tuple[str, ...]
    mean: bool
    init_min: float
    init_max: float
    hash_size: int | None
    max_rows: int | None
    placement: str | None = None
    """As in the configuration, with a folder as an absolute path. None follows the model."""
    dtype: str = "fp32"
    admit_after: int | None = None
    evict: str | None = None
    ttl_steps: int | None = None
    reserve: int = 0
    seed: int | None = None
    """A loaded checkpoint's, in place of the collection's."""

    @property
    def remote(self) -> bool:
        return self.placement == "remote"

    @property
    def has_policy(self) -> bool:
        return bool(self.admit_after or self.evict or self.ttl_steps)

    @property
    def memory(self) -> _engine.Memory:
        """Where it lies until it moves to a device."""
        kind, _, where = (self.placement or "").partition(":")
        if kind == "numa":
            return _engine.Memory.numa(int(where))
        return _engine.Memory.file(os.fsencode(where)) if kind == "file" else _engine.Memory()

    @property
    def row_limit(self) -> int | None:
        """Past this the table is full."""
        return None if self.evict else self.max_rows

    def by_public_name(self) -> dict[str, Any]:
        fields = {_PUBLIC_NAMES.get(name, name): value for name, value in self._asdict().items()}
        fields["pooling"] = "mean" if fields.pop("mean") else "sum"
        return fields

    def native(self, seed: int | None = None, cacheable: bool = True) -> _engine.TableConfig:
        """A `seed` overrides the store's."""
        return _engine.TableConfig(
            self.name,
            self.dim,
            self.features,
            self.mean,
            self.init_min,
            self.init_max,
            self.hash_size,
            self.max_rows,
            _engine.Format[self.dtype.upper()],
            self.admit_after or 0,
            _engine.Evict[(self.evict or "never").upper()],
            self.ttl_steps,
            self.memory,
            self.reserve,
            cacheable,
            seed if self.seed is None else self.seed,
        )


_HONOURED = {field.name for field in dataclasses.fields(EmbeddingBagConfig)}


def specify(config: Any) -> TableSpec:
    """Reads one of our configurations or TorchRec's, and refuses whatever it cannot honour."""
    if not dataclasses.is_dataclass(config) or not hasattr(config, "get_weight_init_min"):
        raise TypeError(
            f"tables must be EmbeddingBagConfig or EmbeddingConfig objects, but one is {config!r}"
        )
    return _Reader(config).spec()


class _Reader:
    def __init__(self, config: Any) -> None:
        self.config = config
        self.table = f'table "{config.name}"'

    def spec(self) -> TableSpec:
        config = self.config
        if not isinstance(config.name, str):
            raise TypeError(f"a table's name must be a string, but one is {config.name!r}")
        self.refuse_foreign_fields()
        if (self.integer("num_embeddings") or 0) < 0:
            raise ValueError(f"{self.table}: num_embeddings cannot be {config.num_embeddings}")
        return TableSpec(
            config.name,
            self.integer("embedding_dim") or 0,
            self.features(),
            hasattr(config, "pooling") and self.choice("pooling", "sum", "mean") == "mean",
            *self.bounds(),
            self.integer("hash_size"),
            self.integer("max_rows"),
            self.placement(),
            self.dtype(),
            self.integer("admit_after") or None,
            self.option("evict", "lru", "lfu"),
            self.integer("ttl_steps"),
            min(self.integer("num_embeddings") or 0, 2**32),
        )

    def refuse_foreign_fields(self) -> None:
        for field in dataclasses.fields(self.config):
            value = getattr(self.config, field.name)
            if field.name not in _HONOURED and field.default not in (value, dataclasses.MISSING):
                raise ValueError(f"{self.table}: hashbag cannot honour {field.name}={value!r}")

    def choice(self, field: str, *allowed: str) -> str:
        value = getattr(self.config, field)
        name = str(getattr(value, "name", value)).lower()
        if name not in allowed:
            raise ValueError(f"{self.table}: {field} must be {' or '.join(allowed)}, but is {value!r}")
        return name

    def option(self, field: str, *allowed: str) -> str | None:
        return None if getattr(self.config, field, None) is None else self.choice(field, *allowed)

    def placement(self) -> str | None:
        value = getattr(self.config, "placement", None)
        if value is None:
            return None
        kind, colon, where = value.partition(":") if isinstance(value, str) else ("", "", "")
        kind = kind.lower()
        if not colon and kind in ("device", "host", "remote"):
            return kind
        if kind == "numa" and where.isdecimal() and len(where) < 10:
            return f"numa:{int(where)}"
        if kind == "file" and where and "\0" not in where:
            return f"file:{os.path.abspath(os.path.expanduser(where))}"
        raise ValueError(
            f'{self.table}: placement must be "device", "host", "remote", "numa:N" or "file:PATH", '
            f"but is {value!r}"
        )

    def dtype(self) -> str:
        named, dtype = self.choice("data_type", *DTYPES), getattr(self.config, "dtype", None)
        if dtype is None:
            return named
        name = next((name for name, known in DTYPES.items() if known == dtype), None)
        if name is None:
            raise ValueError(f"{self.table}: dtype must be one of {list(DTYPES.values())}, but is {dtype!r}")
        if named not in ("fp32", name):
            raise ValueError(f"{self.table}: dtype is {dtype}, but data_type is {named.upper()}")
        return name

    def integer(self, field: str) -> int | None:
        value = getattr(self.config, field, None)
        if value is None:
            return None
        if not hasattr(value, "__index__"):
            raise TypeError(f"{self.table}: {field} must be an integer, but is {value!r}")
        number = operator.index(value)
        if number.bit_length() > 63 and field != "num_embeddings":
            raise ValueError(f"{self.table}: {field} cannot be {number}")
        return number

    def features(self) -> tuple[str, ...]:
        names = self.config.feature_names or [self.config.name]
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"{self.table}: feature_names must be a list of strings, but is {names!r}")
        return tuple(names)

    def bounds(self) -> tuple[float, float]:
        low, high = self.config.get_weight_init_min(), self.config.get_weight_init_max()
        init_fn = self.config.init_fn
        filled_in = (
            isinstance(init_fn, functools.partial)
            and init_fn.func is torch.nn.init.uniform_
            and init_fn.keywords == {"a": low, "b": high}
        )
        if init_fn is not None and not filled_in:
            raise ValueError(
                f"{self.table}: hashbag cannot honour init_fn, since a row is made when its id arrives. "
                "Leave it out and set weight_init_min and weight_init_max, or use table(name).write"
            )
        return float(low), float(high)
