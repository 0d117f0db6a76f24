"""Gradient clipping by the joint norm of dense parameters and tables."""

import math

import torch
from torch._compile import _disable_dynamo

from hashbag.tables.collection import groups_in, world_of
from hashbag.tables.group import TableGroup


@_disable_dynamo
@torch.no_grad()
def clip_grad_norm_(
    model: torch.nn.Module, max_norm: float, *, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """Scales all of `model`'s gradients so that their 2-norm is at most `max_norm`; returns the norm before.

    A table's part of the norm is that of its rows' summed gradients. Under `GradScaler`, first call
    `unscale_` for every optimizer. If the norm is not finite, the finite gradients become zeros.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm cannot be {max_norm}")
    groups = groups_in(model)
    sentinels = {id(group.sentinel.parameter) for group in groups}
    dense = [p for p in model.parameters() if id(p) not in sentinels]
    squares = float(torch.nn.utils.get_total_norm([p.grad for p in dense if p.grad is not None])) ** 2
    if world := world_of(groups):
        tables = [table for group in groups for table in group.store.tables]
        squares += world.squared_norm(
            tables, [factor for group in groups for factor in _unscale_factors(group)]
        )
    else:
        squares += sum(group.store.squared_gradient_norm(_unscale_factors(group)) for group in groups)

    norm = torch.tensor(math.sqrt(squares), dtype=torch.float32)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' norm is {float(norm)}, so they cannot be clipped")
    if max_norm == math.inf:
        return norm
    # GradScaler skips only the optimizer that overflowed, so a NaN must not spread to the others.
    bounded = norm.nan_to_num(nan=math.inf, posinf=math.inf)
    torch.nn.utils.clip_grads_with_norm_(dense, max_norm, bounded)
    scale = float(torch.clamp(max_norm / (bounded + 1e-6), max=1.0))  # torch's formula
    for group in groups:
        group.store.scale_gradients(scale)
    return norm


def _unscale_factors(group: TableGroup) -> list[float]:
    factors: dict[int, float] = {}
    for optimizer in group.optimizers:
        factors.update(optimizer.unscale_factors(group))
    return [factors.get(table, 1.0) for table in range(len(group.specs))]
