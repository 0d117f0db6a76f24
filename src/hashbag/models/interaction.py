"""The dot product of every pair of a sample's vectors."""

from typing import Any

import torch
from torch import nn


class DotInteraction(nn.Module):
    """Maps (samples, vectors, dim) to (samples, pairs), in the order (0, 1), (0, 2), ..., (1, 2), ..."""

    pairs: torch.Tensor
    """Each pair's position in the flattened matrix of all products."""
    pair_at: torch.Tensor
    """The pair at each position of that matrix, on both sides of the diagonal."""

    def __init__(self, vectors: int) -> None:
        super().__init__()
        rows, columns = torch.triu_indices(vectors, vectors, offset=1)
        pair_at = torch.zeros(vectors, vectors, dtype=torch.int64)
        pair_at[rows, columns] = pair_at[columns, rows] = torch.arange(len(rows))
        self.register_buffer("pairs", rows * vectors + columns, persistent=False)
        self.register_buffer("pair_at", pair_at.flatten(), persistent=False)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        products: torch.Tensor = _PairProducts.apply(vectors, self.pairs, self.pair_at)
        return products


class _PairProducts(torch.autograd.Function):
    """The products are symmetric, so backward is one gather and one matrix product.

    Autograd alone would scatter, multiply twice and add, which doubles the interaction's time.
    """

    @staticmethod
    def forward(ctx: Any, vectors: torch.Tensor, pairs: torch.Tensor, pair_at: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(vectors, pair_at)
        return torch.bmm(vectors, vectors.mT).flatten(1).index_select(1, pairs)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        vectors, pair_at = ctx.saved_tensors
        square = grad.index_select(1, pair_at).unflatten(1, (vectors.shape[1], vectors.shape[1]))
        square.diagonal(dim1=1, dim2=2).zero_()
        # Under autocast the gradient is narrower than the vectors.
        return torch.bmm(square, vectors.to(square.dtype)), None, None
