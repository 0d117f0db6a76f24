"""TorchRec's two interfaces to a collection, over tables that train or are frozen.

Lookups are hidden from `torch.compile`, which makes each one graph break that no id count guards.
`_disable_dynamo` is `torch.compiler.disable` without the second that it adds to the import.
"""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from hashbag.devices.accelerator import known
from hashbag.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from hashbag.tables.arrays import ids_per_key
from hashbag.tables.config import TableSpec


class Tables(torch.nn.Module):
    """Names the outputs. A subclass supplies the rows, through `table` and `_lookup`."""

    _configs: list[Any]

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def table(self, name: str) -> Any:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return "\n".join(repr(self.table(name)) for name in self._indices)

    def _lookup(self, features: Any, pooled: bool, weighted: bool) -> Sequence[Tensor]:
        """One matrix of all pooled outputs, or one matrix for each unpooled output."""
        raise NotImplementedError

    def _name_outputs(self, specs: list[TableSpec]) -> None:
        self._specs = specs
        self._indices = {spec.name: index for index, spec in enumerate(specs)}
        readers = collections.Counter(feature for spec in specs for feature in spec.features)
        self._names_by_table = [
            [feature if readers[feature] == 1 else f"{feature}@{spec.name}" for feature in spec.features]
            for spec in specs
        ]
        self._names = [name for names in self._names_by_table for name in names]
        self._dims = [spec.dim for spec in specs for _ in spec.features]

    def _index_of(self, name: str) -> int:
        if name not in self._indices:
            raise ValueError(f'there is no table "{name}"; the tables are {list(self._indices)}')
        return self._indices[name]

    def _unpooled(self, features: Any, with_ids: bool) -> dict[str, JaggedTensor]:
        outputs = self._lookup(features, False, False)
        keys = list(features.keys())
        lengths = features.lengths() if hasattr(features, "lengths") else features.offsets().diff()
        ids = features.values() if with_ids else None
        if not outputs[0].is_cpu:
            lengths, ids = known[outputs[0].device].crossing.up([lengths, ids])
        lengths = lengths.reshape(len(keys), len(lengths) // len(keys))
        lengths_of = dict(zip(keys, lengths.unbind(), strict=True))
        ids_of = {} if ids is None else dict(zip(keys, ids.split(ids_per_key(features)), strict=True))
        read = (feature for spec in self._specs for feature in spec.features)
        result = {}
        for name, feature, values in zip(self._names, read, outputs, strict=True):
            # So that compiled code which follows is not specialised to this batch's number of ids.
            torch._dynamo.maybe_mark_dynamic(values, 0)
            result[name] = JaggedTensor(values, weights=ids_of.get(feature), lengths=lengths_of[feature])
        return result


class Pooled(Tables):
    _is_weighted: bool

    @_disable_dynamo
    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        (values,) = self._lookup(features, True, self._is_weighted)
        return KeyedTensor(self._names, self._dims, values)

    @_disable_dynamo
    def unpooled(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """One vector for each id, from the same tables. Per-id weights are not applied."""
        return self._unpooled(features, with_ids=False)

    def is_weighted(self) -> bool:
        return self._is_weighted

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs


class Unpooled(Tables):
    _need_indices: bool

    @_disable_dynamo
    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """With `need_indices`, each output's `weights()` are its ids."""
        return self._unpooled(features, with_ids=self._need_indices)

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_dim(self) -> int:
        dims = sorted(set(self._dims))
        if len(dims) > 1:
            raise ValueError(f"the tables have different dimensions: {dims}")
        return dims[0]

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._names_by_table
