"""The two collections of tables, with TorchRec's interfaces.

Their lookups are hidden from `torch.compile`, which makes each one graph break that no id count guards.
`_disable_dynamo` is `torch.compiler.disable` without the second that it adds to the import.
"""

from collections.abc import Iterable
from typing import Any

from torch._compile import _disable_dynamo

from hashbag.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from hashbag.tables.collection import Collection, Device
from hashbag.tables.lookup import lookup


class EmbeddingBagCollection(Collection):
    """Pools each feature's bags of raw ids into one vector a sample."""

    _state_prefix = "embedding_bags."

    def __init__(
        self, tables: Iterable[Any], is_weighted: bool = False, device: Device = None, *, seed: int = 0
    ) -> None:
        super().__init__(tables, device, seed)
        self._is_weighted = is_weighted
        self._dims = [spec.dim for spec in self._group.specs for _ in spec.features]

    @_disable_dynamo
    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        (values,) = lookup(
            self._group, features, pooled=True, training=self.training, weighted=self._is_weighted
        )
        return KeyedTensor(self._names, self._dims, values)

    @_disable_dynamo
    def unpooled(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """One vector for each id, from the same tables. Per-id weights are not applied."""
        return self._unpooled(features, with_ids=False)

    def is_weighted(self) -> bool:
        return self._is_weighted

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs


class EmbeddingCollection(Collection):
    """Looks up one vector for each raw id."""

    _state_prefix = "embeddings."

    def __init__(
        self, tables: Iterable[Any], device: Device = None, need_indices: bool = False, *, seed: int = 0
    ) -> None:
        super().__init__(tables, device, seed)
        self._need_indices = need_indices

    @_disable_dynamo
    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """With `need_indices`, each output's `weights()` are its ids."""
        return self._unpooled(features, with_ids=self._need_indices)

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_dim(self) -> int:
        dims = sorted({spec.dim for spec in self._group.specs})
        if len(dims) > 1:
            raise ValueError(f"the tables have different dimensions: {dims}")
        return dims[0]

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._names_by_table
