"""Kills a saving process at random moments, and counts how often the old and the new checkpoint was left."""

import collections
import itertools
import os
import random
import signal
import time
import traceback

import torch

import hashbag as hb
from hashbag.checkpoint import streams
from tests.checkpoint.support import strays

ROWS = 200


def make():
    tables = hb.EmbeddingBagCollection([hb.EmbeddingBagConfig(name=name, embedding_dim=4) for name in "ab"])
    tables.register_buffer("version", torch.zeros(()))
    return tables


def advance(tables, version):
    """Slides a window of ids on by 20. A row holds the version that brought it."""
    for name in "ab":
        tables.table(name).erase(torch.arange(20) + 20 * version - ROWS)
        tables.table(name).write(torch.arange(20) + 20 * version, torch.full((20, 4), version))
    tables.version.fill_(version)


def load_whole(path, tables):
    version = hb.load(path, tables)
    expected = torch.arange(20 * (version + 1) - ROWS, 20 * (version + 1))
    assert tables.version == version
    for name in "ab":
        assert torch.equal(tables.table(name).ids(), expected)
        assert torch.equal(tables.table(name).read(expected), (expected // 20).float()[:, None].expand(-1, 4))
    return version


def save_forever(path, tables, version, kind, pipe):
    try:
        for next_version in itertools.count(version + 1):
            advance(tables, next_version)
            os.write(pipe, b".")
            hb.save(path, tables, None, incremental=kind != "full", extra=next_version)
            if kind == "compacted":
                hb.compact(path)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def kill_saves(path, kills):
    """For a process of its own, which it forks."""
    torch.set_num_threads(1)  # OpenMP does not survive a fork
    streams.PART_BYTES = 2048
    choose, tables, outcomes = random.Random(0), make(), collections.Counter()
    for version in range(ROWS // 20):
        advance(tables, version)
    hb.save(path, tables, None, extra=version)
    delay = 0.01
    for _ in range(kills):
        kind = choose.choice(["full", "incremental", "compacted"])
        ours, theirs = os.pipe()
        if (child := os.fork()) == 0:
            save_forever(path, tables, version, kind, theirs)
        os.close(theirs)
        os.read(ours, 1)
        time.sleep(choose.uniform(0, delay))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        begun = 1 + len(os.read(ours, 4096))
        os.close(ours)
        before, version = version, load_whole(path, tables)
        assert version - before in (begun - 1, begun)
        outcomes["new" if version - before == begun else "old"] += 1
        outcomes["most strays"] = max(outcomes["most strays"], len(strays(path)))
        delay *= 1.05 if begun == 1 else 0.85  # so that the moments span a save on any machine
    hb.save(path, tables, None, incremental=True, extra=version)
    return outcomes
