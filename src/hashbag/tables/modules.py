"""The two collections of trainable tables."""

from collections.abc import Iterable
from typing import Any

from hashbag.tables.collection import Collection, Device
from hashbag.tables.interface import Pooled, Unpooled


class EmbeddingBagCollection(Collection, Pooled):
    """Pools each feature's bags of raw ids into one vector a sample."""

    _state_prefix = "embedding_bags."

    def __init__(
        self,
        tables: Iterable[Any],
        is_weighted: bool = False,
        device: Device = None,
        *,
        seed: int = 0,
        cache_bytes: int | None = None,
    ) -> None:
        super().__init__(tables, device, seed, cache_bytes)
        self._is_weighted = is_weighted


class EmbeddingCollection(Collection, Unpooled):
    """Looks up one vector for each raw id."""

    _state_prefix = "embeddings."

    def __init__(
        self,
        tables: Iterable[Any],
        device: Device = None,
        need_indices: bool = False,
        *,
        seed: int = 0,
        cache_bytes: int | None = None,
    ) -> None:
        super().__init__(tables, device, seed, cache_bytes)
        self._need_indices = need_indices
