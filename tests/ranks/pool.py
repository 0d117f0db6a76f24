"""Long-lived rank processes on loopback, which run one function after another."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

DEADLINE = 60  # seconds; only a hang comes near it
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Ranks are forked from a server that has done the slow imports, so a new pool is cheap.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "hashbag", "pytest"])


class Pool:
    """A world of `size` ranks. With `may_die`, a rank that ends answers with its exit code."""

    def __init__(self, size, folder, group_timeout=2 * DEADLINE, may_die=False):
        self.processes, self._pipes, self._may_die = [], [], may_die
        ready = _context.Barrier(size)  # so that a slow start does not count against the group's timeout
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (rank, size, folder / "store", group_timeout, ready, theirs)
            self.processes.append(_context.Process(target=_work, args=arguments, daemon=True))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        self._ready = ready

    @property
    def closed(self):
        return not self._pipes

    def run(self, function, *arguments):
        """What `function(*arguments)` returns on each rank. A failure on any rank closes the pool."""
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, arguments)))
            return self._collect()
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self._pipes, strict=False):
            process.join(DEADLINE)
            pipe.close()
        self._pipes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _collect(self):
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        results, failures = [None] * len(waiting), []
        end = time.monotonic() + DEADLINE
        while waiting and (ready := wait(waiting, max(0, end - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                passed, results[rank] = self._receive(rank)
                if not passed:
                    failures.append(f"Rank {rank} failed: {results[rank]}")
                    end = min(end, time.monotonic() + 0.5)  # the others may be waiting for this one
        if waiting and not failures:
            failures.append(f"Ranks {list(waiting.values())} hang; their stacks are in the captured stderr")
            for rank in waiting.values():
                os.kill(self.processes[rank].pid, signal.SIGUSR1)
                time.sleep(0.2)
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return results

    def _receive(self, rank):
        with contextlib.suppress(EOFError, ConnectionError):
            return pickle.loads(self._pipes[rank].recv_bytes())
        self.processes[rank].join(DEADLINE)
        return self._may_die, f"exit code {self.processes[rank].exitcode}"


def _work(rank, size, store, group_timeout, ready, pipe):
    gc.freeze()  # or the collector would walk, and so copy, all that the imports made
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    ready.wait(DEADLINE)
    dist.init_process_group(
        "gloo", f"file://{store}", timeout=timedelta(seconds=group_timeout), world_size=size, rank=rank
    )
    with contextlib.suppress(EOFError):
        while True:
            pipe.send_bytes(_answer(pipe.recv_bytes()))


def _answer(request):
    # Plain pickle, since a pipe's own would move tensors to shared memory.
    try:
        function, arguments = pickle.loads(request)
        return pickle.dumps((True, function(*arguments)))
    except BaseException:
        return pickle.dumps((False, traceback.format_exc()))
