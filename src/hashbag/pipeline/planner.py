"""Guesses the lookups that a batch will cause, and does the part of them that no step can make stale."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from hashbag.tables.collection import Collection
from hashbag.tables.group import TableGroup
from hashbag.tables.lookahead import Kind, Lookahead, Prepared
from hashbag.tables.lookup import prepare
from hashbag.tables.modules import EmbeddingBagCollection

Wishes = dict[Kind, bool] | None
"""The kinds of lookup to prepare and whether each trains; None until a batch has shown them."""

# A kind of lookup is still prepared after this many batches without it.
_PATIENCE = 3


class Planner:
    """Of one collection."""

    def __init__(self, collection: Collection, background: Callable[[Callable[[], None]], Any]) -> None:
        self.group: TableGroup = collection._group
        _ = self.group.store  # made here rather than on two threads at once
        self.lookahead = Lookahead(background)
        self.wishes: Wishes = None
        self._unused_for: dict[Kind, int] = {}
        self._collection = collection
        self._features = {feature for spec in self.group.specs for feature in spec.features}

    def reads(self, features: Any) -> bool:
        return self._features.issubset(features.keys())

    def reads_on_host(self, features: Any) -> bool:
        lanes = self.group.lanes
        return self.reads(features) and (not lanes or any(lane.reads_ids_on_host for lane in lanes))

    def learn(self) -> None:
        """Call when a batch is over."""
        seen, self.lookahead.seen = self.lookahead.seen, {}
        self._unused_for = {kind: count + 1 for kind, count in self._unused_for.items() if count < _PATIENCE}
        self._unused_for |= dict.fromkeys(seen, 0)
        if self.wishes is not None or seen:
            known = (self.wishes or {}) | seen
            self.wishes = {kind: known[kind] for kind in self._unused_for}

    def prepare(self, candidates: Iterable[Any], wishes: Wishes) -> list[Prepared]:
        """Any thread may call it."""
        found = []
        for features in candidates:
            keys = tuple(features.keys())
            for kind, trains in (self._guess(features) if wishes is None else wishes).items():
                if kind.keys == keys:
                    # The lookup itself will say what is wrong with the batch, if it comes to that.
                    with contextlib.suppress(TypeError, ValueError):
                        found.append(prepare(self.group, features, kind, trains))
        return found

    def _guess(self, features: Any) -> dict[Kind, bool]:
        if not self.reads(features):
            return {}
        tables = self._collection
        weighted = isinstance(tables, EmbeddingBagCollection) and tables.is_weighted()
        pooled = isinstance(tables, EmbeddingBagCollection)
        lanes = [lane for lane in self.group.lanes if lane.reads_ids_on_host] if self.group.lanes else [None]
        return {
            Kind(tuple(features.keys()), pooled, weighted, False, lane): tables.training for lane in lanes
        }
