"""The tensors of a table's parts."""

from hashbag.checkpoint.parts import CODES
from hashbag.checkpoint.records import Layer, Layout, Part, Piece, TableEntry
from hashbag.tables.config import DTYPES

Source = tuple[Part, list[Piece]]
"""A part, and what it must hold."""

# In these, a shape is that of one row.
ERASED = [Piece("erased", "I64", [])]
COUNTS = [Piece("counts", "I64", [3])]


def of_rows(layout: Layout) -> list[Piece]:
    return [
        Piece("ids", "I64", []),
        *[Piece("uses", "I64", [2])] * layout.uses,
        *(Piece(state(index), "F32", [width]) for index, width in enumerate(layout.widths) if width),
        Piece("weights", CODES[DTYPES[layout.dtype]], [layout.dim]),
    ]


def state(index: int) -> str:
    return f"state.{index}"


def sources(parts: list[Part], columns: list[Piece]) -> list[Source]:
    return [(part, [Piece(c.name, c.dtype, [part.rows, *c.shape]) for c in columns]) for part in parts]


def of_layer(table: TableEntry, layer: Layer) -> list[Source]:
    """Erasures come first, since an erased id may have come back."""
    return sources(layer.erased, ERASED) + sources(layer.rows, of_rows(table.layout()))


def of_table(table: TableEntry) -> list[Source]:
    """In the order in which they apply."""
    layers = [source for layer in table.layers for source in of_layer(table, layer)]
    return layers + sources(table.counts, COUNTS)
