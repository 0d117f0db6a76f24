"""What a lookup's backward pass must learn of autograd, wherever the tables are."""

from typing import Any

import torch
from torch import Tensor

MOVED = "the tables were moved to another device between this lookup and its backward pass"


def take_record(ctx: Any) -> Any:
    record = ctx.record
    if record is None:
        raise RuntimeError(
            "this lookup's backward pass has run already; pass retain_graph=True the first time"
        )
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.record = None  # as torch frees saved tensors, though the caller may keep the loss
    return record


def refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("the gradient of per-id weights cannot be differentiated again")


def accumulates(ctx: Any) -> tuple[bool, Tensor | None]:
    """Whether the tables keep this pass's gradient, and the gradient of the sentinel, the first input."""
    if torch._dynamo.compiled_autograd.in_compiled_autograd_region:
        raise RuntimeError(
            "tables cannot train under compiled autograd, which hides zero_grad() and clipping from "
            "them. Set torch._dynamo.config.compiled_autograd = False"
        )
    try:
        return torch._C._will_engine_execute_node(ctx.next_functions[0][0]), None
    except RuntimeError:
        # torch.autograd.grad asks for the sentinel's gradient. It must leave none behind.
        return False, torch.zeros_like(ctx.group.sentinel.parameter)
