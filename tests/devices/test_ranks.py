"""Sharded tables under models on accelerators."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hashbag as hb
from hashbag.ranks import link
from tests.devices.support import Model, assert_near, batches, fit, state
from tests.support import randn

pytestmark = pytest.mark.ranks(2)


class Tables(Model):
    """Without dense parameters, so that ranks which share a GPU need no NCCL."""

    def __init__(self, **options):
        super().__init__(**options)
        self.head.requires_grad_(False)


def _trained(device, folder, **options):
    model = Tables(**options).to(device)
    for name, dim in {"a": 4, "c": 8}.items():  # these rows are handed over
        model.tables.table(name).write(torch.arange(9), randn(9, dim))
    hb.distribute(model.tables)
    sparse, own = hb.optim.Adam(model, lr=0.1, eps=1e-3), batches(4, first=4 * dist.get_rank())
    seen = fit(model, sparse, hb.prefetch(model, own[:3], device=device))
    hb.save(folder, model.tables, [sparse])
    fit(model, sparse, own)
    hb.load(folder, model.tables, [sparse])
    model(own[3].to(device)).backward()
    seen.append(hb.optim.clip_grad_norm_(model, 0.5))
    sparse.step()
    return model, [seen, state(model, sparse)]


def _train_as_on_the_cpu(device, folder, **options):
    model, outcome = _trained(device, folder / "device", **options)
    assert_near(outcome, _trained("cpu", folder / "cpu", **options)[1])
    return model.tables._group.world


def test_shards_on_the_host_serve_a_model_on_an_accelerator(accelerator, tmp_path):
    _train_as_on_the_cpu(accelerator, tmp_path)


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_each_rank_has_its_shard_on_its_gpu(gpu, cache_bytes, tmp_path):
    options = {"a": {"placement": "host"}, "c": {"admit_after": 2}, "cache_bytes": cache_bytes}
    world = _train_as_on_the_cpu(gpu, tmp_path, **options)
    assert [world.shards.store.uses_device(t) for t in range(3)] == [cache_bytes > 0, True, True]


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_vectors_and_gradients_travel_between_device_buffers(gpu, tmp_path):
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cpu:gloo,cuda:nccl"),
        mock.patch.object(link, "_StagedWork", wraps=link._StagedWork) as staged,
    ):
        _train_as_on_the_cpu(gpu, tmp_path)
    assert staged.call_count == 2 * 8 + 1  # a lookup and a step for each batch, and one norm


def test_a_memory_rank_without_a_gpu_serves_a_trainer_with_one(gpu):
    options = {"a": {"placement": "remote"}, "b": {"placement": "host"}}
    model = hb.distribute(Model(**options).to("cpu" if dist.get_rank() else gpu), memory_ranks=1)
    sparse = hb.optim.RowwiseAdagrad(model, lr=0.1, eps=1e-3)
    if dist.get_rank():
        hb.serve(model, sparse)
        return
    outcome = [fit(model, sparse, hb.prefetch(model, batches(4), device=gpu)), state(model, sparse)]
    hb.dismiss(model)
    reference = Model(**options)
    its_sparse = hb.optim.RowwiseAdagrad(reference, lr=0.1, eps=1e-3)
    assert_near(outcome, [fit(reference, its_sparse, batches(4)), state(reference, its_sparse)])
