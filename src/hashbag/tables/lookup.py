"""A lookup in all of a group's tables, and its place in autograd's graph."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from hashbag import _engine
from hashbag.tables.arrays import INT32_OR_64, capsules, floats, from_dlpack, gradient, integers, parts_of
from hashbag.tables.group import TableGroup
from hashbag.tables.lookahead import Kind, Lookahead, Prepared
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

    record = lookahead = None
    try:
        batch, weights = native_batch(features, weighted)
        needs_rows = grad_enabled and weights is not None and weights.requires_grad
        if group.lookaheads:
            kind = Kind(tuple(features.keys()), pooled, weighted, needs_rows)
            record, lookahead = _take_prepared(group, kind, batch, trains)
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
        if lookahead and group.world.owns_rows:
            lookahead.background(group.world.use_idle_time())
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
    batch, _ = native_batch(features, kind.weighted)
    # From a copy, since the loop's body may edit the tensors meanwhile.
    content, wiring = batch.copy(), group.wiring(list(kind.keys))
    if group.world is None:
        return Prepared(kind, content, group.store.prepare(wiring, content, kind.pooled, trains))
    return Prepared(kind, content, group.store.route(wiring, content, kind.pooled, kind.needs_rows))


def native_batch(features: Any, weighted: bool) -> tuple[_engine.Batch, Tensor | None]:
    if not hasattr(features, "lengths") and not hasattr(features, "offsets"):
        raise TypeError(f"a lookup takes a KeyedJaggedTensor, but got {type(features).__name__}")
    lengths, is_offsets, weights, samples = parts_of(features, weighted)
    batch = _engine.Batch(
        integers(features.values(), "ids"),
        integers(lengths, "offsets" if is_offsets else "lengths", INT32_OR_64),
        is_offsets,
        None if weights is None else floats(weights, "weights", 1),
        samples,
    )
    return batch, weights


def _take_prepared(
    group: TableGroup, kind: Kind, batch: _engine.Batch, trains: bool
) -> tuple[Any, Lookahead | None]:
    for lookahead in group.lookaheads:
        lookahead.seen[kind] = trains or lookahead.seen.get(kind, False)
    for lookahead in reversed(group.lookaheads):
        if (work := lookahead.take(kind, batch)) is not None:
            return work, lookahead
    return None, None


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
