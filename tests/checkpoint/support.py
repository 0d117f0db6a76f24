"""A small run with every kind of state, and ways to look at a checkpoint's files."""

import json
import zlib

import torch

import hashbag as hb
from tests.support import assert_same, random_batch, snapshot

TABLES = {
    "a": {"embedding_dim": 4, "admit_after": 2},
    "b": {"embedding_dim": 3, "max_rows": 12, "evict": "lfu", "dtype": torch.bfloat16},
    "c": {"embedding_dim": 5, "hash_size": 11},
    "d": {"embedding_dim": 1, "ttl_steps": 2, "dtype": torch.float16},
}


class Net(torch.nn.Module):
    def __init__(self, seed, changes):
        super().__init__()
        configs = [hb.EmbeddingBagConfig(name=n, **f | changes.get(n, {})) for n, f in TABLES.items()]
        self.tables = hb.EmbeddingBagCollection(configs, seed=seed)
        width = sum(config.embedding_dim for config in configs)
        self.norm, self.head = torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 1)

    def forward(self, features):
        return (self.head(self.norm(self.tables(features).values())) - 1).square().mean()


class Run:
    """`a={"max_rows": 3}` changes that table's config."""

    def __init__(self, seed=0, optimizer="Adam", **changes):
        torch.manual_seed(seed)
        self.model = Net(seed, changes)
        self.sparse = getattr(hb.optim, optimizer)(self.model, lr=0.1)
        self.dense = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.sparse, [2, 7], 0.5)
        self.optimizers = [self.sparse, self.dense, self.schedule]

    def train(self, *steps):
        for step in steps:
            self.model(random_batch(step, list(TABLES), vocabulary=60)).backward()
            for optimizer in self.optimizers:
                optimizer.step()
            self.model.zero_grad()
        return self

    def table(self, name):
        return self.model.tables.table(name)

    def save(self, path, **options):
        hb.save(path, self.model, self.optimizers, **options)
        return self

    def load(self, path, **options):
        self.extra = hb.load(path, self.model, self.optimizers, **options)
        return self

    def state(self):
        return snapshot(self.model, *self.optimizers)


def chain(path):
    """A run that has made a full save and two incremental ones."""
    return (
        Run()
        .train(0, 1)
        .save(path)
        .train(2)
        .save(path, incremental=True)
        .train(3)
        .save(path, incremental=True)
    )


def assert_same_future(run, other):
    """Further steps show the state that no state dict has: seeds, clocks, uses and counts."""
    assert_same(run.state(), other.state())
    assert_same(run.train(20, 21, 22).state(), other.train(20, 21, 22).state())


def files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def read_manifest(path):
    return json.loads((path / "manifest.json").read_text())["checkpoint"]


def write_manifest(path, contents):
    """With a right checksum, as docs/checkpoints.md defines it."""
    rest = json.dumps(contents) + "}\n"
    crc = zlib.crc32(rest.encode())
    first = f'{{"format": "hashbag-checkpoint", "version": 1, "crc32": {crc}, "checkpoint":\n'
    (path / "manifest.json").write_text(first + rest)


def parts_in(node):
    """The records of all parts in a manifest."""
    if isinstance(node, dict) and "crc32" in node:
        return [node]
    inner = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [part for item in inner for part in parts_in(item)]


def strays(path):
    """The files that the checkpoint does not need."""
    return files(path).keys() - {"manifest.json", *(part["file"] for part in parts_in(read_manifest(path)))}


def kinds(path):
    return [link["kind"] for link in hb.inspect(path)["chain"]]
