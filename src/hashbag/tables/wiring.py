"""Remembers how a batch's keys map to tables, since every batch of a run usually has the same keys."""

from collections.abc import Callable

from hashbag import _engine


class LastWiring:
    """Threads may share it: the keys and their wiring are replaced together."""

    def __init__(self) -> None:
        self._last: tuple[list[str], _engine.Wiring] | None = None

    def of(self, keys: list[str], wire: Callable[[list[str]], _engine.Wiring]) -> _engine.Wiring:
        last = self._last
        if last is None or last[0] != keys:
            last = self._last = (list(keys), wire(list(keys)))
        return last[1]
