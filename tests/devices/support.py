"""A model of three tables and a linear layer, which trains the same way on any device."""

import contextlib
import threading

import torch

import hashbag as hb
from hashbag.devices.accelerator import accelerator_of
from tests.devices import standin
from tests.support import assert_same, make_optimizer, randn, random_batch

KEYS = ("a", "b", "c", "d")


def collection(a=None, b=None, c=None, **options):
    """Each table's argument is its further configuration. Table "b" is read by two features."""
    configs = [
        hb.EmbeddingBagConfig(name="a", embedding_dim=4, **a or {}),
        hb.EmbeddingBagConfig(name="b", embedding_dim=3, feature_names=["d", "b"], pooling="mean", **b or {}),
        hb.EmbeddingBagConfig(name="c", embedding_dim=8, **c or {}),
    ]
    return hb.EmbeddingBagCollection(configs, **options)


class Model(torch.nn.Module):
    """Calling it gives the loss."""

    def __init__(self, **options):
        super().__init__()
        self.tables = collection(**options)
        self.head = torch.nn.Linear(18, 1, bias=False)
        self.head.weight.data = randn(1, 18)

    def forward(self, features):
        return (self.head(self.tables(features).values()) - 1).square().mean()


def batches(count, first=0, **options):
    return [random_batch(seed, KEYS, **options) for seed in range(first, first + count)]


def fit(model, sparse, features):
    losses = []
    for each in features:
        loss = model(each)
        loss.backward()
        sparse.step()
        model.zero_grad()
        losses.append(loss.detach())
    return [loss.cpu() for loss in losses]


def let_prefetching_catch_up(model):
    """Waits until the background thread has loaded the next batch, and has no idle work left."""
    (lookahead,) = model.tables._group.lookaheads
    (stages, _), done = lookahead.upcoming.args, threading.Event()
    stages._requests[0].wait()
    lookahead.background(done.set)
    done.wait()


def state(*owners):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, [o.state_dict() for o in owners])


def assert_near(actual, expected):
    assert_same(actual, expected, tolerance=2e-5)


def assert_as_on_the_cpu(device, scenario, optimizer="Adam", **options):
    """What `scenario(model, sparse)` returns, and the state that it leaves, are the same on both."""
    outcomes = []
    for where in (device, "cpu"):
        model = Model(**options).to(where)
        sparse = make_optimizer(optimizer, model, **({} if optimizer == "SGD" else {"eps": 1e-3}))
        outcomes.append([scenario(model, sparse), state(model, sparse)])
    assert_near(*outcomes)


def lanes(tables):
    return {type(lane).__name__: lane.tables for lane in tables._group.lanes}


@contextlib.contextmanager
def never_waiting(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        before = (standin.control("waits"), list(standin.waits))
        yield
        assert (standin.control("waits"), standin.waits) == before


def capture(device, work):
    """Gives a function that replays it. The emulator captures hashbag's kernels, but not torch's."""
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay
    accelerator = accelerator_of(device)
    accelerator.capture = standin.control("begin_capture")
    try:
        work()
    finally:
        emulated, accelerator.capture = standin.control("end_capture", accelerator.capture), 0
    return lambda: standin.control("replay", emulated)
