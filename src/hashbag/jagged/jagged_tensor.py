"""One feature's bags."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hashbag.jagged.bags import Bags, Device


class JaggedTensor(Bags):
    """Bags of different lengths, laid end to end along the first dimension of `values`.

    Give `lengths`, or `offsets` with one entry more. The constructor only stores its arguments; methods
    that cut the values check them first.
    """

    def __init__(
        self,
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> None:
        self._values = values
        self._weights = weights
        self._lengths = lengths
        self._offsets = offsets

    @staticmethod
    def empty(
        is_weighted: bool = False,
        device: Device | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> JaggedTensor:
        """No bags."""
        return JaggedTensor(
            torch.empty(0, dtype=values_dtype, device=device),
            torch.empty(0, dtype=weights_dtype, device=device) if is_weighted else None,
            torch.empty(0, dtype=lengths_dtype, device=device),
        )

    @staticmethod
    def from_dense(values: Sequence[Tensor], weights: Sequence[Tensor] | None = None) -> JaggedTensor:
        """One bag for each tensor."""
        lengths = [bag.shape[0] for bag in values]
        if weights is not None and [bag.shape[0] for bag in weights] != lengths:
            raise ValueError("from_dense: each bag needs as many weights as it has values")
        if not lengths:
            return JaggedTensor.empty(is_weighted=weights is not None)
        return JaggedTensor(
            torch.cat(list(values)),
            None if weights is None else torch.cat(list(weights)),
            torch.tensor(lengths, dtype=torch.int32, device=values[0].device),
        )

    @staticmethod
    def from_dense_lengths(values: Tensor, lengths: Tensor, weights: Tensor | None = None) -> JaggedTensor:
        """Bag i is the first `lengths[i]` entries of the padded row `values[i]`."""
        if values.dim() < 2 or lengths.shape != values.shape[:1]:
            raise ValueError(
                "from_dense_lengths: needs one padded row for each length, but values have shape "
                f"{list(values.shape)} and lengths {list(lengths.shape)}"
            )
        width = values.shape[1]
        if ((lengths < 0) | (lengths > width)).any():
            raise ValueError(f"from_dense_lengths: lengths must lie between 0 and the rows' width, {width}")
        kept = torch.arange(width, device=lengths.device) < lengths[:, None]
        return JaggedTensor(values[kept], None if weights is None else weights[kept], lengths)

    def to_dense(self) -> list[Tensor]:
        """One view of the values for each bag."""
        return self._cut(self._values)

    def to_dense_weights(self) -> list[Tensor] | None:
        return None if self._weights is None else self._cut(self._weights)

    def to_padded_dense(self, desired_length: int | None = None, padding_value: float = 0.0) -> Tensor:
        """One row for each bag, padded or cut short at its end to `desired_length`.

        The default is the longest bag's length. Give it under `torch.compile`, so that the result's shape
        does not depend on the data.
        """
        return self._pad(self._values, desired_length, padding_value)

    def to_padded_dense_weights(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> Tensor | None:
        return None if self._weights is None else self._pad(self._weights, desired_length, padding_value)

    def __repr__(self) -> str:
        return f"JaggedTensor({self._fields()})"

    def _cut(self, flat: Tensor) -> list[Tensor]:
        lengths, _ = self._checked()
        return list(flat.split_with_sizes(lengths.tolist()))

    def _pad(self, flat: Tensor, width: int | None, padding_value: float) -> Tensor:
        lengths, offsets = self._checked()
        if width is None:
            width = int(lengths.max()) if lengths.numel() else 0
        if width < 0:
            raise ValueError(f"to_padded_dense: desired_length is {width}, which is negative")
        # Gaps read one extra entry that holds the padding, which also serves when there are no values.
        source = torch.cat([flat, flat.new_full((1, *flat.shape[1:]), padding_value)])
        columns = torch.arange(width, device=flat.device)
        positions = torch.where(columns < lengths[:, None], offsets[:-1, None] + columns, flat.shape[0])
        return source.index_select(0, positions.flatten()).view(lengths.shape[0], width, *flat.shape[1:])
