"""Runs `hashbag train` as ranks on pretended hosts, with the environment that torchrun would give them.

The ranks are forked from a server that has done the slow imports, so a job costs a fraction of a real launch.
"""

import json
import multiprocessing
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from hashbag.cli import app
from hashbag.trainer.launch import loopback_store

_DEADLINE_SECONDS = 120

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "hashbag", "pytest"])


@dataclass
class Host:
    processes: int
    arguments: list
    folder: Path | None = None
    """Its working directory."""


@dataclass
class Outcome:
    statuses: list[int]
    stdout: str
    stderr_by_host: list[str]

    def report(self):
        assert set(self.statuses) == {0}, self.stderr_by_host
        return json.loads(self.stdout)


def run_hosts(scratch: Path, *hosts: Host, fault=None) -> Outcome:
    """Each rank first calls `fault`, if there is one, with its number."""
    store = loopback_store()
    stdout, *stderrs = (scratch / f"stream-{number}" for number in range(1 + len(hosts)))
    for stream in (stdout, *stderrs):
        stream.write_text("")
    places = [(number, local) for number, host in enumerate(hosts) for local in range(host.processes)]
    ranks = []
    for rank, (number, local) in enumerate(places):
        environment = {
            "RANK": rank,
            "WORLD_SIZE": len(places),
            "LOCAL_RANK": local,
            "LOCAL_WORLD_SIZE": hosts[number].processes,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": store.port,
            "TORCHELASTIC_RUN_ID": "test",
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        }
        host = hosts[number]
        arguments = (host.arguments, host.folder or scratch, environment, stdout, stderrs[number], fault)
        ranks.append(_context.Process(target=_be_a_rank, args=arguments))
    try:
        for process in ranks:
            process.start()
        deadline = time.monotonic() + _DEADLINE_SECONDS
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        statuses = [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
    return Outcome(statuses, stdout.read_text(), [stream.read_text() for stream in stderrs])


def _be_a_rank(arguments, folder, environment, stdout, stderr, fault):
    os.chdir(folder)
    os.environ.update({name: str(value) for name, value in environment.items()})
    for number, stream in ((1, stdout), (2, stderr)):
        os.dup2(os.open(stream, os.O_WRONLY | os.O_APPEND), number)
    if fault:
        fault(environment["RANK"])
    app(["train", "--threads", "1", *map(str, arguments)], prog_name="hashbag")
