"""A lookup in all of a group's tables, and its place in autograd's graph."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from hashbag import _engine
from hashbag.tables.arrays import INT32_OR_64, capsules, floats, from_dlpack, gradient, integers, parts_of
from hashbag.tables.group import TableGroup


def lookup(
    group: TableGroup, features: Any, *, pooled: bool, training: bool, weighted: bool
) -> tuple[Tensor, ...]:
    """One matrix of all pooled outputs, or one matrix for each unpooled output."""
    if not hasattr(features, "lengths") and not hasattr(features, "offsets"):
        raise TypeError(f"a lookup takes a KeyedJaggedTensor, but got {type(features).__name__}")
    lengths, is_offsets, weights, samples = parts_of(features, weighted)
    parameter = group.sentinel.parameter
    training = training and parameter.requires_grad
    grad_enabled = torch.is_grad_enabled()
    trains = grad_enabled and training and len(group.frozen) < len(group.specs)
    if trains and DistributedDataParallel._active_ddp_module is not None:
        _refuse_replicas(DistributedDataParallel._active_ddp_module)

    outputs, record = group.store.lookup(
        group.wiring(features.keys()),
        integers(features.values(), "ids"),
        integers(lengths, "offsets" if is_offsets else "lengths", INT32_OR_64),
        is_offsets,
        None if weights is None else floats(weights, "weights", 1),
        samples,
        pooled,
        training,
        trains or (grad_enabled and weights is not None and weights.requires_grad),
    )
    if record is None:
        return tuple(map(from_dlpack, outputs))
    tracked: tuple[Tensor, ...] = _Lookup.apply(
        parameter if trains else None, weights, (group, record, outputs)
    )
    return tracked


def _refuse_replicas(wrapper: DistributedDataParallel) -> None:
    if wrapper.process_group.size() > 1:
        raise RuntimeError(
            "DistributedDataParallel cannot train hashbag tables: it does not see their gradients, so each "
            "rank's copy would drift apart. Train in one process, or freeze the tables"
        )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _sentinel: Tensor | None,
        _weights: Tensor | None,
        done: tuple[TableGroup, _engine.Record, list[Any]],
    ) -> tuple[Tensor, ...]:
        ctx.group, ctx.record, outputs = done
        ctx.set_materialize_grads(False)  # the rows of an unused output are not touched
        return tuple(map(from_dlpack, outputs))

    @staticmethod
    @_disable_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        group: TableGroup = ctx.group
        record = ctx.record
        if record is None:
            raise RuntimeError(
                "this lookup's backward pass has run already; pass retain_graph=True the first time"
            )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.record = None  # as torch frees saved tensors, though the caller may keep the loss

        gradients = tuple(map(gradient, gradients))
        for_sentinel = for_weights = None
        if ctx.needs_input_grad[1]:
            if torch.is_grad_enabled():
                raise RuntimeError("the gradient of per-id weights cannot be differentiated again")
            for_weights = from_dlpack(group.store.weight_gradients(record, capsules(gradients)))
        if ctx.needs_input_grad[0]:
            if torch._dynamo.compiled_autograd.in_compiled_autograd_region:
                raise RuntimeError(
                    "tables cannot train under compiled autograd, which hides zero_grad() and clipping from "
                    "them. Set torch._dynamo.config.compiled_autograd = False"
                )
            try:
                accumulates = torch._C._will_engine_execute_node(ctx.next_functions[0][0])
            except RuntimeError:
                # torch.autograd.grad asks for the sentinel's gradient. It must leave none behind.
                accumulates, for_sentinel = False, torch.zeros_like(group.sentinel.parameter)
            if accumulates:
                group.keep_gradients(record, capsules(gradients))
        return for_sentinel, for_weights, None
