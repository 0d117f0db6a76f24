"""Replicates a model's dense part with DistributedDataParallel, without wrapping the model."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel


def replicate(
    model: torch.nn.Module, sentinels: list[Tensor], group: dist.ProcessGroup | None, options: dict[str, Any]
) -> None:
    """Gives the model a `forward` that goes through DDP, and `no_sync`. No `group` means no replicas."""
    ignored = {id(sentinel) for sentinel in sentinels}
    dense = [parameter for parameter in model.parameters() if id(parameter) not in ignored]
    no_sync: Callable[[], Any] = contextlib.nullcontext
    if group is not None:
        trained = [parameter for parameter in dense if parameter.requires_grad]
        # Older DDPs send buffers only if they do so at every forward too, which hangs an uneven eval.
        for tensor in (*model.buffers(), *(() if trained else dense)):
            dist.broadcast(tensor.detach(), 0, group=group)
        if trained:
            replicas = _Replicas(model, ignored, trained, group, options)
            model.forward, no_sync = replicas.forward, replicas.ddp.no_sync
    model.no_sync = no_sync  # type: ignore[assignment]


def _at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class _Original(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.forward = model.forward


class _Replicas:
    """DDP averages only in the first backward pass after a forward. This averages after any other."""

    def __init__(
        self,
        model: torch.nn.Module,
        ignored: set[int],
        trained: list[torch.nn.Parameter],
        group: dist.ProcessGroup,
        options: dict[str, Any],
    ) -> None:
        original = _Original(model)
        names = [name for name, p in original.named_parameters(remove_duplicate=False) if id(p) in ignored]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(original, names)
        if "forward_sync_buffers" not in options and "broadcast_buffers" not in options:
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            options = {"forward_sync_buffers" if renamed else "broadcast_buffers": False, **options}
        self.ddp = DistributedDataParallel(original, process_group=group, **options)
        self._group = group
        self._trained = trained
        self._forward_ran = False
        self._backward_pass = -1
        for parameter in trained:
            parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = self.ddp(*args, **kwargs)
        self._forward_ran |= torch.is_grad_enabled() and self.ddp.require_backward_grad_sync
        return result

    @_disable_dynamo
    def _note_gradient(self, *_arguments: Any) -> None:
        current = torch._C._current_graph_task_id()
        if current != self._backward_pass:
            self._backward_pass = current
            _at_end_of_backward(self._after_backward)

    def _after_backward(self) -> None:
        if (node := torch._C._current_autograd_node()) is not None:
            node.register_hook(self._note_gradient)  # reentrant checkpointing: the outer pass goes on
            return
        if self._backward_pass == -1:
            return
        self._backward_pass = -1
        covered, self._forward_ran = self._forward_ran, False
        if covered:  # DDP itself would only raise at the next forward, after a step on unaveraged gradients
            _at_end_of_backward(self.ddp._check_reducer_finalized)
        elif self.ddp.require_backward_grad_sync:
            self._average()

    def _average(self) -> None:
        # What was averaged before is the same on all ranks, and stays as it is.
        trained = self._trained
        parts = [(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).flatten() for p in trained]
        flat = torch.cat([*parts, parts[0].new_tensor([p.grad is not None for p in trained])])
        dist.all_reduce(flat.div_(self._group.size()), group=self._group)
        *means, used = flat.split([*map(len, parts), len(parts)])
        for parameter, mean, anywhere in zip(trained, means, used.tolist(), strict=True):
            if anywhere:
                mean = mean.view_as(parameter).to(parameter.dtype)
                was_sparse = parameter.grad is not None and parameter.grad.is_sparse
                parameter.grad = mean.to_sparse(1) if was_sparse else mean
