"""Ranks that share no network stack, as on two hosts."""

import contextlib
import json
import shutil
import subprocess
import uuid

import pytest

from tests.ranks import program
from tests.ranks.job import Job, assert_agrees_with_one_process
from tests.ranks.pool import DEADLINE

INTERFACE = "veth0"


def ip(*arguments):
    return subprocess.run(
        ["ip", *arguments], capture_output=True, text=True, timeout=DEADLINE, check=True
    ).stdout


@pytest.fixture
def namespaces():
    """Two new namespaces joined by a veth pair, which lives in them and goes with them."""
    if shutil.which("ip") is None:
        pytest.skip("iproute2 is not installed")
    names = [f"hashbag-test-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            peer = ["peer", "name", INTERFACE, "netns", names[1]]
            ip("-n", names[0], "link", "add", "name", INTERFACE, "type", "veth", *peer)
            ip("netns", "exec", names[0], "true")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.strip()}")
        for host, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.200.0.{host}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                ip("-n", name, "link", "set", "dev", interface, "up")
        yield names


def test_trainers_and_a_memory_rank_in_two_network_namespaces_learn_what_one_process_does(
    namespaces, tmp_path
):
    job = Job(3, 1)
    with contextlib.ExitStack() as stack:
        hosts = [
            stack.enter_context(
                program.started(tmp_path, job, "destroy", ranks, INTERFACE, ["ip", "netns", "exec", name])
            )
            for name, ranks in zip(namespaces, [[0], [1, 2]], strict=True)
        ]
        for host in hosts:
            program.finish(host)
    assert_agrees_with_one_process(program.outcomes(tmp_path, job), program.train, job, {})
    (link,) = json.loads(ip("-n", namespaces[0], "-json", "-statistics", "link", "show", "dev", INTERFACE))
    assert link["stats64"]["rx"]["bytes"] > 10_000
