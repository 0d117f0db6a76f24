"""torch.compile, activation checkpointing, conversions of the module and DistributedDataParallel."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hashbag as hb
from tests.support import (
    Model,
    assert_close,
    assert_same,
    batch,
    one_table,
    random_batch,
    run_python,
    snapshot,
    train,
    two_tables,
)


def fit(model, call, seeds=range(3)):
    optimizers = [hb.optim.Adagrad(model, lr=0.1), torch.optim.SGD(model.parameters(), lr=0.1)]
    for seed in seeds:
        call(random_batch(seed)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return snapshot(model)


class Surrounded(Model):
    """Has dense work on both sides of the lookup, so that each break makes one more graph."""

    def forward(self, features):
        before = self.head.weight.tanh().sum()
        pooled = self.tables(features)
        return (self.head(torch.cat([pooled["a"], pooled.to_dict()["b"]], 1)) - before).square().mean()


class Sequential(Model):
    def forward(self, features):
        rows = self.tables.unpooled(features)
        padded = torch.cat([rows["a"].to_padded_dense(3), rows["b"].to_padded_dense(3)], 2)
        return (self.head(padded) - 1).square().mean()


def test_a_compiled_model_breaks_once_and_never_recompiles_as_id_counts_change(graphs):
    model, reference = Surrounded(), Surrounded()
    assert len({len(random_batch(seed).values()) for seed in range(6)}) > 3
    compiled = torch.compile(model, backend=graphs.backend)
    assert_same(fit(model, compiled, range(6)), fit(reference, reference, range(6)))
    assert len(graphs) == 2


def test_a_compiled_sequence_model_settles_once_its_shapes_are_dynamic(graphs):
    model, reference = Sequential(), Sequential()
    compiled = torch.compile(model, backend=graphs.backend)
    assert_same(fit(model, compiled), fit(reference, reference))
    settled = len(graphs)
    fit(model, compiled, range(3, 9))
    assert 0 < settled == len(graphs)


@pytest.mark.usefixtures("graphs")
def test_a_compiled_backward_reaches_the_tables():
    model, reference = Surrounded(), Surrounded()
    assert_close(fit(model, torch.compile(model, backend="aot_eager")), fit(reference, reference))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_a_lookup_once(reentrant):
    def checkpointed(features):
        # The reentrant form only runs backward if some input needs a gradient.
        one = torch.ones((), requires_grad=True)
        return checkpoint(lambda factor: model(features) * factor, one, use_reentrant=reentrant)

    model, reference = Model(), Model()
    assert_same(fit(model, checkpointed), fit(reference, reference))


@pytest.mark.parametrize("convert", ["cpu", "float", "double", "bfloat16"])
def test_converting_the_module_leaves_its_tables_training_in_fp32(convert):
    tables, reference = two_tables(), two_tables()
    for each in (tables, reference):
        sparse = hb.optim.Adam(each, lr=0.1)
        train(each, sparse, random_batch(0))
        if each is tables:
            getattr(tables, convert)()
        train(each, sparse, random_batch(1))
    assert_same(snapshot(tables), snapshot(reference))


@pytest.mark.parametrize("device", [None, "cpu", torch.device("cpu"), torch.device("meta")])
def test_a_collection_lives_on_the_cpu_whichever_legal_device_it_is_given(device):
    config = hb.EmbeddingBagConfig(name="a", embedding_dim=4)
    tables = hb.EmbeddingBagCollection(tables=[config], device=device, seed=0)
    assert_same(tables(batch(a=[[1]])).values(), one_table()(batch(a=[[1]])).values())
    assert (tables.device, tables.is_weighted()) == (torch.device("cpu"), False)


def test_torchs_default_dtype_does_not_reach_the_tables():
    def run():
        tables = two_tables()
        train(tables, hb.optim.Adam(tables, lr=0.1), random_batch(0))
        return snapshot(tables)

    expected = run()
    torch.set_default_dtype(torch.float64)
    try:
        actual = run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(actual, expected)


def test_several_threads_may_look_up_at_once():
    tables = two_tables()
    batches = [random_batch(seed, samples=2000, vocabulary=5000) for seed in range(8)]
    train(tables, hb.optim.SGD(tables, lr=0.1), batches[0])
    expected = [tables(features).values() for features in batches]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda features: tables(features).values(), batches * 4)), expected * 4)


TRAIN_UNDER_DDP = """
import datetime, sys, torch, hashbag as hb
from tests.support import Model, random_batch

rank, ranks, store = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
torch.distributed.init_process_group("gloo", store, datetime.timedelta(seconds=60), ranks, rank)
model = Model()
sparse = hb.optim.SGD(model, lr=0.1)
try:
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for seed in range(2):
        wrapped(random_batch(seed + rank)).backward()
        sparse.step()
except RuntimeError as error:
    print("refused:", error)
print("empty" if len(model.tables.table("a")) == 0 else "trained")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("ranks", [1, 2])
def test_plain_ddp_is_refused_where_the_replicas_tables_would_drift_apart(tmp_path, ranks):
    def run(rank):
        arguments = (str(rank), str(ranks), (tmp_path / "store").as_uri())
        return run_python("-c", TRAIN_UNDER_DDP, *arguments, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(ranks) as pool:
        for result in pool.map(run, range(ranks)):
            assert result.stdout.endswith("trained\n" if ranks == 1 else "empty\n"), result.stderr
            assert ("DistributedDataParallel" in result.stdout) == (ranks > 1)
