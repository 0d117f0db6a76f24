"""A lookup in all of a group's tables, and its place in autograd's graph."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from hashbag.devices.lookup import lookup_in_lanes
from hashbag.tables import backward
from hashbag.tables.arrays import capsules, from_dlpack, gradient, host_batch, parts_of
from hashbag.tables.group import TableGroup
from hashbag.tables.lookahead import Kind, Prepared, take_prepared
from hashbag.tables.stages import stage


def lookup(
    group: TableGroup, features: Any, *, pooled: bool, training: bool, weighted: bool
) -> tuple[Tensor, ...]:
    """One matrix of all pooled outputs, or one matrix for each unpooled output."""
    parameter = group.sentinel.parameter
    training = training and parameter.requires_grad
    grad_enabled = torch.is_grad_enabled()
    trains = grad_enabled and training and len(group.frozen) < len(group.specs)
    store, sharded = group.store, group.world is not None
    if trains and not sharded and DistributedDataParallel._active_ddp_module is not None:
        _refuse_replicas(DistributedDataParallel._active_ddp_module)
    if group.accelerator is not None:
        return lookup_in_lanes(group, features, pooled, training, trains, weighted)

    record = lookahead = None
    try:
        parts = parts_of(features, weighted)
        batch, weights = host_batch(parts), parts.weights
        needs_rows = grad_enabled and weights is not None and weights.requires_grad
        if group.lookaheads:
            kind = Kind(tuple(features.keys()), pooled, weighted, needs_rows)
            record, lookahead = take_prepared(group.lookaheads, kind, batch, trains)
        if record is None:
            wiring = group.wiring(features.keys())
            record = store.route(wiring, batch, pooled, needs_rows) if sharded else None
    except Exception as error:
        group.fail(error)

    if group.world is not None:
        later = lookahead and lookahead.announce(kind)
        outputs = store.fetch(
            record, later, pooled=pooled, training=training, trains=trains, needs_rows=needs_rows
        )
        if lookahead:
            store.use_idle_time(lookahead.background)
    elif record is None:
        outputs, record = store.lookup(wiring, batch, pooled, training, trains or needs_rows)
    else:
        with stage("pool"):
            outputs = store.finish(record, training)
    group.lookups += 1
    group.prefetched_lookups += lookahead is not None
    if not (trains or needs_rows):
        return tuple(map(from_dlpack, outputs))
    tracked: tuple[Tensor, ...] = _Lookup.apply(
        parameter if trains else None, weights, (group, record, outputs)
    )
    return tracked


def prepare(group: TableGroup, features: Any, kind: Kind, trains: bool) -> Prepared:
    """Does ahead of time, on any thread, the part of a lookup that no step can make stale."""
    # From a copy, since the loop's body may edit the tensors meanwhile.
    content = host_batch(parts_of(features, kind.weighted)).copy()
    if kind.lane is not None:
        prepared: Prepared = kind.lane.prepare(content, kind, trains)
        return prepared
    wiring = group.wiring(list(kind.keys))
    if group.world is None:
        return Prepared(kind, content, group.store.prepare(wiring, content, kind.pooled, trains))
    return Prepared(kind, content, group.store.route(wiring, content, kind.pooled, kind.needs_rows))


def _refuse_replicas(wrapper: DistributedDataParallel) -> None:
    if wrapper.process_group.size() > 1:
        raise RuntimeError(
            "DistributedDataParallel cannot train hashbag tables: it does not see their gradients, so each "
            "rank's copy would drift apart. Use hashbag.distribute in its place, or freeze the tables"
        )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _sentinel: Tensor | None,
        _weights: Tensor | None,
        done: tuple[TableGroup, Any, list[Any]],
    ) -> tuple[Tensor, ...]:
        ctx.group, ctx.record, outputs = done
        ctx.set_materialize_grads(False)  # the rows of an unused output are not touched
        return tuple(map(from_dlpack, outputs))

    @staticmethod
    @_disable_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        group: TableGroup = ctx.group
        record = backward.take_record(ctx)
        if group.accelerator is not None:
            raise RuntimeError(backward.MOVED)
        gradients = tuple(map(gradient, gradients))
        for_sentinel = for_weights = None
        if ctx.needs_input_grad[1]:
            backward.refuse_second_order()
            for_weights = from_dlpack(group.store.weight_gradients(record, capsules(gradients)))
        if ctx.needs_input_grad[0]:
            accumulates, for_sentinel = backward.accumulates(ctx)
            if accumulates:
                group.keep_gradients(group.store, record, capsules(gradients))
        return for_sentinel, for_weights, None
