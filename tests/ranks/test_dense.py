"""Dense gradients are averaged once in every backward pass outside `no_sync`, or the pass raises."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import hashbag as hb
from tests.ranks.job import Job, on
from tests.support import one_table, randn


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = one_table()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            x = checkpoint(layer, x, use_reentrant=True)
        return x


def loss_of(job, module):
    return module(torch.cat([randn(3, 4, seed=rank) for rank in job.parts])).square().mean()


def gradients(model):
    return [parameter.grad for parameter in model.layers.parameters()]


@on(Job(2))
def test_a_forward_inside_no_sync_is_averaged_by_a_backward_outside_it(job):
    model = job.distribute(Layers())
    with job.no_sync(model):
        loss = loss_of(job, model)
    loss.backward()
    job.note(gradients(model))


@on(Job(2))
def test_reentrant_checkpointing_takes_no_further_collective(job):
    model = job.distribute(Layers(), gradient_as_bucket_view=True)
    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
        for _ in range(2):
            model.zero_grad()
            loss_of(job, model).backward()
    job.note(gradients(model))


@on(Job(2))
def test_a_backward_that_ddp_cannot_finish_raises_at_once(job):
    model = job.distribute(Layers())
    loss_of(job, model)
    with pytest.raises(RuntimeError, match="find_unused_parameters"):
        loss_of(job, model.layers[0]).backward()


@on(Job(2))
def test_batches_that_cannot_be_emptied_are_never_repeated_as_padding(job):
    seen = []
    with pytest.raises(TypeError, match='uneven="stop"'):
        seen.extend(hb.prefetch(job.distribute(one_table()), ["first", "second"][: job.rank + 1]))
    assert seen == ["first"]
