"""The collections of a serving file, as read-only modules."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from hashbag import _engine
from hashbag.tables.arrays import from_dlpack, host_batch, integers, parts_of
from hashbag.tables.config import EmbeddingBagConfig, EmbeddingConfig, PoolingType, specify
from hashbag.tables.handle import Ids
from hashbag.tables.interface import Pooled, Tables, Unpooled
from hashbag.tables.wiring import LastWiring


def open(path: str | os.PathLike[str], *, verify: bool = True, copy: bool = False) -> dict[str, "Frozen"]:
    """Maps a file that `export` wrote. Returns its collections by their module names in the model.

    `verify=False` skips the rows' checksums, so that a file of any size opens at once. `copy=True` reads the
    file into private memory in place of mapping it.
    """
    modules: dict[str, Frozen] = {}
    for native in _engine.open_serving_file(Path(path), bool(verify), bool(copy)):
        try:
            source = _Source(native)
        except UnicodeDecodeError as error:
            raise _engine.ServingFileError(f"cannot open {path}: a name in it is not UTF-8") from error
        kind = FrozenEmbeddingBagCollection if source.facts["pooled"] else FrozenEmbeddingCollection
        modules |= dict.fromkeys(source.facts["modules"], kind(source))
    return modules


class _Source:
    """A native collection, which copies of a module share."""

    def __init__(self, native: _engine.FrozenCollection) -> None:
        self.native = native
        self.facts = native.describe()
        self.wired = LastWiring()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Source":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("frozen tables cannot be pickled; call hashbag.open in each process")


class FrozenTable:
    """One table of a frozen collection, as `collection.table(name)` returns it."""

    def __init__(self, source: _Source, index: int) -> None:
        self._source = source
        self._index = index
        self._facts = source.facts["tables"][index]

    @property
    def name(self) -> str:
        return str(self._facts["name"])

    def __len__(self) -> int:
        return int(self._facts["rows"])

    def ids(self) -> Tensor:
        """The ids that have rows, in rising order."""
        return from_dlpack(self._source.native.ids(self._index))

    def read(self, ids: Ids) -> Tensor:
        """Each id's row as fp32; zeros for an id that has none."""
        return from_dlpack(self._source.native.read(self._index, integers(torch.as_tensor(ids), "ids")))

    def stats(self) -> dict[str, Any]:
        """`rows`, `dim`, `dtype`, and the `bytes` that the table takes in the file."""
        return {name: self._facts[name] for name in ("rows", "dim", "dtype", "bytes")}

    def __repr__(self) -> str:
        return "FrozenTable(name={name!r}, rows={rows}, dim={dim}, dtype={dtype!r})".format(**self._facts)


class Frozen(Tables):
    """Has no parameters and no state. It reads as the exported collection did in eval mode."""

    def __init__(self, source: _Source) -> None:
        super().__init__()
        self._source = source
        self._configs = [_config(table, source.facts["pooled"]) for table in source.facts["tables"]]
        self._name_outputs([specify(config) for config in self._configs])
        self.eval()

    def table(self, name: str) -> FrozenTable:
        """The handle of one table."""
        return FrozenTable(self._source, self._index_of(name))

    def _lookup(self, features: Any, pooled: bool, weighted: bool) -> Sequence[Tensor]:
        parts = parts_of(features, weighted)
        batch, weights = host_batch(parts), parts.weights
        native = self._source.native
        outputs = native.lookup(self._source.wired.of(features.keys(), native.wire), batch, pooled)
        if weights is not None and weights.requires_grad:
            return [_NoWeightGradient.apply(weights, outputs[0])]
        return list(map(from_dlpack, outputs))


class FrozenEmbeddingBagCollection(Frozen, Pooled):
    def __init__(self, source: _Source) -> None:
        super().__init__(source)
        self._is_weighted = source.facts["weighted"]


class FrozenEmbeddingCollection(Frozen, Unpooled):
    def __init__(self, source: _Source) -> None:
        super().__init__(source)
        self._need_indices = source.facts["need_indices"]


def _config(table: dict[str, Any], pooled: bool) -> EmbeddingConfig:
    fields = {
        "name": table["name"],
        "embedding_dim": table["dim"],
        "feature_names": table["features"],
        "hash_size": table["hash_size"],
    }
    if not pooled:
        return EmbeddingConfig(**fields)
    return EmbeddingBagConfig(**fields, pooling=PoolingType.MEAN if table["mean"] else PoolingType.SUM)


class _NoWeightGradient(torch.autograd.Function):
    """Lets learned weights serve, but not silently stop learning."""

    @staticmethod
    def forward(ctx: Any, _weights: Tensor, pooled: Any) -> Tensor:
        return from_dlpack(pooled)

    @staticmethod
    def backward(ctx: Any, *_gradients: Tensor) -> NoReturn:
        raise RuntimeError("frozen tables give no gradient for per-id weights; detach the weights")
