"""The lookups that `hashbag.prefetch` has begun in one collection, and how a real lookup finds its own."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from hashbag import _engine


class Kind(NamedTuple):
    """All that a lookup's early work depends on, besides the batch's content."""

    keys: tuple[str, ...]
    pooled: bool
    weighted: bool
    needs_rows: bool
    """For the gradient of the per-id weights."""
    lane: Any = None
    """Under an accelerator, which of the collection's tables it reads."""


@dataclasses.dataclass
class Prepared:
    kind: Kind
    content: _engine.Batch
    work: Any
    """A local store's Record, or a sharded store's Order."""
    announced: bool = False


class Lookahead:
    """Nothing is traced: the lookups that one batch caused are those prepared for later ones."""

    def __init__(self, background: Callable[[Callable[[], None]], Any]) -> None:
        self.background = background
        self.current: list[Prepared] = []
        self.upcoming: Callable[[], list[Prepared]] = list
        self.seen: dict[Kind, bool] = {}
        """Whether a lookup of each kind has trained."""

    def take(self, kind: Kind, batch: _engine.Batch) -> Any:
        """The work that was done for this very content, if any."""
        for index, prepared in enumerate(self.current):
            if prepared.kind == kind and prepared.content.matches(batch):
                return self.current.pop(index).work
        return None

    def announce(self, kind: Kind) -> Any:
        """The work of one like lookup of the next batch, if it is ready."""
        for prepared in self.upcoming():
            if prepared.kind == kind and not prepared.announced:
                prepared.announced = True
                return prepared.work
        return None


def take_prepared(
    lookaheads: list[Lookahead], kind: Kind, batch: _engine.Batch, trains: bool
) -> tuple[Any, Lookahead | None]:
    """Notes a lookup, and gives its early work with the lookahead that had it."""
    for lookahead in lookaheads:
        lookahead.seen[kind] = trains or lookahead.seen.get(kind, False)
    for lookahead in reversed(lookaheads):
        if (work := lookahead.take(kind, batch)) is not None:
            return work, lookahead
    return None, None
