"""Operations that run out of address space. Run as a program, since the limit binds a whole process."""

import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import hashbag as hb
from tests.support import assert_same, backward, batch, one_table, snapshot, train

SMALL = batch(narrow=[[1, 2]], wide=[[1, 2]])
# One bag, so that the lookup is small and only the rows, 250 MiB of them, are not.
LARGE = batch(narrow=[[2, 3]], wide=[list(range(8000))])


@contextmanager
def runs_out():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 64 * 2**20, limits[1]))
    try:
        with pytest.raises(MemoryError):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@contextmanager
def unharmed():
    """Yields trained tables, then checks that they are as they were and train as if left alone."""
    pairs = []
    for _ in range(2):
        widths = {"narrow": 4, "wide": 8192}
        configs = [hb.EmbeddingBagConfig(name=name, embedding_dim=dim) for name, dim in widths.items()]
        tables = hb.EmbeddingBagCollection(tables=configs, seed=0)
        pairs.append((tables, hb.optim.Adam(tables, lr=0.1)))
        train(*pairs[-1], SMALL)
    yield pairs[0]
    assert_same(snapshot(*pairs[0]), snapshot(*pairs[1]))
    for pair in pairs:
        pair[1].zero_grad()
        train(*pair, batch(narrow=[[2, 3]], wide=[[2, 3, 7999]]))
    assert_same(snapshot(*pairs[0]), snapshot(*pairs[1]))


def step():
    with unharmed() as (tables, sparse):
        backward(tables, LARGE)
        with runs_out():
            sparse.step()


def write():
    rows = torch.empty(8000, 8192)
    with unharmed() as (tables, _), runs_out():
        tables.table("wide").write(torch.arange(8000), rows)


def load():
    with unharmed() as (tables, _):
        state = {"embedding_bags.narrow.weight": torch.ones(3, 4)}
        state["embedding_bags.wide.weight"] = torch.empty(8000, 8192)
        with runs_out():
            tables.load_state_dict(state)


def plan():
    features = hb.KeyedJaggedTensor(["narrow", "wide"], torch.arange(2**25), lengths=torch.tensor([2**25, 0]))
    with unharmed() as (tables, _), runs_out():
        tables(features)


def output():
    features = batch(narrow=[[]] * 8000, wide=[[]] * 8000)
    with unharmed() as (tables, _), runs_out():
        tables(features)


def create():
    with runs_out():
        one_table(dim=8192, hash_size=8000)


OPERATIONS = [step, write, load, plan, output, create]

if __name__ == "__main__":
    # A thread that cannot get its stack ends the process, so the pool starts before any limit.
    torch.set_num_threads(2)
    torch.ones(2**20).sum()
    for operation in OPERATIONS:
        try:
            operation()
            print(operation.__name__, "ok", flush=True)
        except (Exception, pytest.fail.Exception) as error:
            print(operation.__name__, repr(error), flush=True)
