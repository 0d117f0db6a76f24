"""A lookup under a model on an accelerator: one in each lane, joined in the order of the tables."""

import itertools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from hashbag.devices.lanes import Done, Lane, Request
from hashbag.tables import backward
from hashbag.tables.arrays import parts_of
from hashbag.tables.lookahead import Kind

if TYPE_CHECKING:
    from hashbag.tables.group import TableGroup


def lookup_in_lanes(
    group: "TableGroup", features: Any, pooled: bool, training: bool, trains: bool, weighted: bool
) -> tuple[Tensor, ...]:
    try:
        parts, keys = parts_of(features, weighted), tuple(features.keys())
    except Exception as error:
        group.fail(error)
    if group.lanes[0].accelerator.capturing() and (
        any(lane.reads_ids_on_host for lane in group.lanes)
        or any(tensor is not None and tensor.is_cpu for tensor in parts[:3])
    ):
        raise RuntimeError(
            "a CUDA graph cannot capture a lookup that needs the host. The ids must be on the GPU, and the "
            "tables too: unsharded, and without admission or eviction"
        )
    weights = parts.weights
    needs_rows = torch.is_grad_enabled() and getattr(weights, "requires_grad", False)
    results, prefetched = [], False
    for lane in group.lanes:
        learns = trains and not group.frozen.issuperset(lane.tables)
        kind = Kind(keys, pooled, weighted, needs_rows, lane)
        done = lane.run(group, Request(features, parts, kind, training, learns))
        prefetched |= done.prefetched
        if learns or needs_rows:
            sentinel = group.sentinel.parameter if learns else None
            results.append(_LaneLookup.apply(sentinel, weights, (group, lane, done)))
        else:
            results.append(tuple(done.outputs))
    group.lookups += 1
    group.prefetched_lookups += prefetched
    return results[0] if len(results) == 1 else _joined(group, results, pooled)


def _joined(group: "TableGroup", results: list[tuple[Tensor, ...]], pooled: bool) -> tuple[Tensor, ...]:
    lane_of = {table: number for number, lane in enumerate(group.lanes) for table in lane.tables}
    outputs = [(lane_of[table], spec.dim) for table, spec in enumerate(group.specs) for _ in spec.features]
    if not pooled:
        pieces = [iter(result) for result in results]
        return tuple(next(pieces[lane]) for lane, _ in outputs)
    runs = [(lane, sum(dim for _, dim in run)) for lane, run in itertools.groupby(outputs, lambda o: o[0])]
    pieces = [
        iter(values.split_with_sizes([width for lane, width in runs if lane == number], 1))
        for number, (values,) in enumerate(results)
    ]
    return (torch.cat([next(pieces[lane]) for lane, _ in runs], 1),)


class _LaneLookup(torch.autograd.Function):
    """Autograd runs its backward on the stream that its forward ran on."""

    @staticmethod
    def forward(
        ctx: Any, _sentinel: Tensor | None, weights: Tensor | None, what: tuple["TableGroup", Lane, Done]
    ) -> tuple[Tensor, ...]:
        ctx.group, lane, done = what
        ctx.record = (lane, done.record)
        ctx.weights_device = None if weights is None else weights.device
        ctx.set_materialize_grads(False)
        return tuple(done.outputs)

    @staticmethod
    @_disable_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        group: TableGroup = ctx.group
        lane, record = backward.take_record(ctx)
        if lane not in group.lanes:
            raise RuntimeError(backward.MOVED)
        for_sentinel = for_weights = None
        if ctx.needs_input_grad[1]:
            backward.refuse_second_order()
            for_weights = lane.weight_gradients(record, gradients).to(ctx.weights_device)
        if ctx.needs_input_grad[0]:
            accumulates, for_sentinel = backward.accumulates(ctx)
            if accumulates:
                group.keep_gradients(lane, record, gradients)
        return for_sentinel, for_weights, None
