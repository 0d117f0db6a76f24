"""Recognises the columns of a Criteo file: a label, 13 integers and 26 tokens."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mode

from hashbag.data.head import Head, is_number, read_head
from hashbag.data.samples import DataError, Schema
from hashbag.data.text import Layout, TextFiles

CRITEO = Schema(dense=tuple(f"I{n}" for n in range(1, 14)), sparse=tuple(f"C{n}" for n in range(1, 27)))

_FEATURES = CRITEO.dense + CRITEO.sparse
_COLUMNS = 1 + len(_FEATURES)
_LABEL_NAMES = ("label", "click", "clicked", "target", "y")


def open_criteo(paths: Sequence[Path]) -> TextFiles:
    """Checks the start of every file now, so that a wrong one is reported before any training."""
    return TextFiles(CRITEO, [_layout(read_head(path)) for path in paths])


def _layout(head: Head) -> Layout:
    first = head.rows[0]
    has_header = _is_header(first)
    if has_header and len(head.rows) == 1:
        raise DataError(f"{head.path}: the file has a header but no rows")
    # Without a header the first row has no special authority: it may be the one that is short.
    width = len(first) if has_header else mode(len(row) for row in head.rows)
    names = [name.lower() for name in first]
    is_named = has_header and sum(name.lower() in names for name in _FEATURES) > len(_FEATURES) // 2
    label, *features = _columns_by_name(head, names) if is_named else _columns_by_position(head, width)
    return Layout(
        path=head.path,
        separator=head.separator,
        lines_before=head.first_line - 1 + has_header,
        width=width,
        label=label,
        dense=features[: len(CRITEO.dense)],
        sparse=features[len(CRITEO.dense) :],
    )


def _is_header(row: list[str]) -> bool:
    cells = [cell for cell in row if cell]
    # pandas numbers the columns that have no names.
    return cells == [str(n) for n in range(_COLUMNS)] or not any(map(is_number, cells))


def _columns_by_name(head: Head, names: list[str]) -> list[int]:
    place = f"{head.path}, line {head.first_line}"
    label = next((name for name in _LABEL_NAMES if name in names), None)
    if label is None:
        raise DataError(f"{place}: the header has no label column; name one of them 'label'")
    wanted = (label, *_FEATURES)
    for name in wanted:
        if (count := names.count(name.lower())) != 1:
            raise DataError(f"{place}: the header has {count or 'no'} columns named {name}, but needs one")
    return [names.index(name.lower()) for name in wanted]


def _columns_by_position(head: Head, width: int) -> list[int]:
    columns = list(range(width))
    # A spreadsheet may save empty columns on either side of the table.
    for edge in (0, -1):
        while len(columns) > _COLUMNS and not any(r[columns[edge]] for r in head.rows if len(r) == width):
            columns.pop(edge)
    if len(columns) == _COLUMNS:
        return columns

    if len(columns) == len(_FEATURES):
        advice = "the label seems to be missing, and training and evaluation need it"
    elif len(columns) > _COLUMNS:
        advice = "to have the others ignored, add a header that names label, I1 to I13 and C1 to C26"
    elif len(columns) == 1:
        advice = "they must be separated by tabs, commas, semicolons or bars"
    else:
        advice = "files of other layouts cannot be read"
    raise DataError(
        f"{head.path}, line {head.first_line}: found {width} column{'s' * (width != 1)}, but Criteo data has "
        f"{_COLUMNS} (a label, 13 integers and 26 tokens); {advice}"
    )
