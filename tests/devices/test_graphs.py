"""CUDA graphs and streams."""

import pytest
import torch

import hashbag as hb
from tests.devices.support import Model, assert_near, batches, capture, collection, fit, state
from tests.support import ids, make_optimizer, randn

ROOM = {name: {"num_embeddings": 1000} for name in "abc"}


def _batch_of_64_ids(seed):
    values = torch.randint(0, 200, (64,), generator=torch.Generator().manual_seed(seed))
    lengths = torch.tensor([1, 3, 2, 2]).roll(seed).repeat_interleave(8)
    return hb.KeyedJaggedTensor(list("abcd"), values, lengths=lengths)


def _refill(static, seed):
    static.values().copy_(_batch_of_64_ids(seed).values())
    static.lengths().copy_(_batch_of_64_ids(seed).lengths())


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_replays_of_a_captured_step_train_as_the_cpu_does(gpu, name):
    def run(device):
        tables, static = collection(**ROOM, device=device), _batch_of_64_ids(0).to(device)
        sparse, gradient = make_optimizer(name, tables), randn(8, 18).to(device)
        outputs, seen = [], []

        def step():
            pooled = tables(static).values()
            pooled.backward(gradient)
            sparse.step()
            outputs.append(pooled.detach())

        step()
        replay = step if device == "cpu" else capture(device, step)
        for seed in range(1, 5):
            _refill(static, seed)
            replay()
            seen.append(outputs[-1].cpu().clone())
            if seed == 2:  # the next replay must see these
                tables.table("a").write(_batch_of_64_ids(3).values()[:1], randn(1, 4))
                tables.table("c").erase(ids(*range(0, 200, 3)))
                seen.append(state(sparse))
        step()
        replay()
        return seen, state(tables, sparse), state(tables.cpu(), sparse)

    assert_near(run(gpu), run("cpu"))


@pytest.mark.parametrize("options", [{"placement": "host"}, {"admit_after": 2}])
def test_what_needs_the_host_refuses_to_be_captured(gpu, options):
    tables, (features,) = collection(a=options, b=options, device=gpu), batches(1)
    on_device = features.to(gpu)

    def attempts():
        for use in (lambda: tables(features), lambda: tables(on_device), tables.state_dict):
            with pytest.raises(RuntimeError, match="CUDA graph"):
                use()

    capture(gpu, attempts)


def test_a_whole_model_is_captured(cuda):
    model, reference, static = Model(**ROOM).to(cuda), Model(**ROOM), _batch_of_64_ids(0).to(cuda)
    sparse, side = hb.optim.SGD(model, lr=0.1), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        fit(model, sparse, [static])
    torch.cuda.current_stream().wait_stream(side)
    replay = capture(cuda, lambda: (model(static).backward(), sparse.step()))
    for seed in (1, 2):
        _refill(static, seed)
        replay()
    fit(reference, hb.optim.SGD(reference, lr=0.1), map(_batch_of_64_ids, range(3)))
    assert_near(state(model), state(reference))


def test_all_lanes_wait_for_a_busy_stream(cuda):
    options = {"a": {"placement": "host"}, "c": {"admit_after": 2}}
    model, reference = Model(**options).to(cuda), Model(**options)
    sparse = hb.optim.SGD(model, lr=0.1)

    def delay(*_):
        torch.cuda._sleep(20_000_000)

    model.tables.register_forward_pre_hook(delay)
    model.head.register_full_backward_pre_hook(delay)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        fit(model, sparse, hb.prefetch(model, batches(4), device=cuda))
    fit(reference, hb.optim.SGD(reference, lr=0.1), batches(4))
    assert_near(state(model), state(reference))
