"""`hashbag train --ranks` and torchrun for real: what the processes listen on, print and leave behind."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.trainer.criteo_rows import as_text, make_rows, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

DEADLINE_SECONDS = 180
ENDLESS = ["--samples", 10**12]


class Job:
    """A command with a working and temporary folder of its own, and a variable that marks its processes."""

    def __init__(self, folder, command):
        self.folder = folder
        # Torch keeps a cache for its compiler among the temporary files, whatever the program.
        places = {"TMPDIR": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(folder.parent / "cache")}
        self.process = subprocess.Popen(
            [sys.executable, *map(str, command)],
            cwd=folder,
            env={**os.environ, **places, "JOB": str(folder), "OMP_NUM_THREADS": "2"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def ranks(self):
        """The process id of each living rank."""
        found = {}
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                variables = dict(entry.partition(b"=")[::2] for entry in path.read_bytes().split(b"\0"))
                if variables.get(b"JOB") == bytes(self.folder) and b"RANK" in variables:
                    found[int(variables[b"RANK"])] = int(path.parent.name)
        return found

    def wait_for_training(self):
        # The note on synthetic data comes when all groups have connected.
        assert "synthetic" in self.process.stderr.readline()

    def finish(self):
        """Gives the status and both streams, which end only when no rank holds them open."""
        stdout, stderr = self.process.communicate(timeout=DEADLINE_SECONDS)
        assert not self.ranks()
        assert not list(self.folder.iterdir())
        return self.process.returncode, stdout, stderr


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(*arguments, through=("-m", "hashbag")):
        (folder := tmp_path / f"job-{len(jobs)}").mkdir()
        jobs.append(Job(folder, [*through, "train", *arguments]))
        return jobs[-1]

    yield start
    for job in jobs:
        job.process.kill()
        for pid in job.ranks().values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        job.process.communicate()


def listening_addresses(pid):
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(os.readlink(descriptor))
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    hosts = [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    # An address is printed as 32-bit words in the machine's byte order.
    words = [[int(host[n : n + 8], 16) for n in range(0, len(host), 8)] for host in hosts]
    return [ipaddress.ip_address(b"".join(w.to_bytes(4, sys.byteorder) for w in each)) for each in words]


def test_two_jobs_at_once_listen_on_loopback_and_end_cleanly_on_ctrl_c_or_a_killed_rank(start):
    interrupted, bereaved = jobs = start(*ENDLESS, "--ranks", 2), start(*ENDLESS, "--memory-ranks", 1)
    for job in jobs:
        job.wait_for_training()
        ranks = job.ranks()
        assert len(ranks) == 2
        for pid in (job.process.pid, *ranks.values()):
            assert {str(address) for address in listening_addresses(pid)} == {"127.0.0.1"}
        assert b"--threads\x001\0" in Path(f"/proc/{ranks[0]}/cmdline").read_bytes()

    os.killpg(interrupted.process.pid, signal.SIGINT)
    os.kill(bereaved.ranks()[1], signal.SIGKILL)
    status, stdout, stderr = interrupted.finish()
    assert (status, stdout) == (130, "")
    assert all(line.startswith("Epoch") for line in stderr.splitlines() if line), stderr
    status, stdout, stderr = bereaved.finish()
    assert (status, stdout) == (1, "")
    (message,) = [line for line in stderr.splitlines() if line and not line.startswith("Epoch")]
    assert message.startswith("Error: rank 1 was killed by signal 9")


def test_ranks_end_when_the_launcher_is_killed(start):
    job = start(*ENDLESS, "--ranks", 2)
    while len(job.ranks()) < 2:
        assert job.process.poll() is None
        time.sleep(0.05)
    job.process.kill()
    assert job.finish() == (-signal.SIGKILL, "", "")


def test_a_launch_prints_one_json_object_or_one_message(tmp_path, start):
    rows = make_rows(100)
    good = write(tmp_path / "$$ ${local_rank}.tsv", as_text(rows))
    bad = write(tmp_path / "bad.tsv", as_text([*rows, ["7", *rows[0][1:]]]))
    succeeding, failing = start(good, "--ranks", 2, "--json"), start(bad, "--memory-ranks", 1, "--json")

    status, stdout, stderr = succeeding.finish()
    assert status == 0, stderr
    fields = json.loads(stdout)
    assert (fields["ranks"], fields["train_samples"] + fields["eval_samples"]) == (2, 100)
    assert [line.split()[0] for line in stderr.splitlines()] == ["Epoch", "Evaluating"]

    status, stdout, stderr = failing.finish()
    assert (status, stdout) == (2, "")
    assert stderr.strip() == f"Error: {bad}, line 101: the label (column 1) is '7', but must be 0 or 1"


def test_under_torchrun_it_joins_the_job(tmp_path, start, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # torchrun itself, but on a store that other hosts cannot reach.
    torchrun = (
        "import sys; from hashbag.trainer.launch import loopback_store; from torch.distributed import run; "
        "store = loopback_store(); run.main([f'--master-port={store.port}', *sys.argv[1:]])"
    )
    through = ["-c", torchrun, "--nproc-per-node", 2, "--log-dir", tmp_path / "logs", "-m", "hashbag"]
    status, stdout, stderr = start("--samples", 100, "--memory-ranks", 1, "--json", through=through).finish()
    assert status == 0, stderr
    fields = json.loads(stdout)
    assert (fields["ranks"], fields["memory_ranks"]) == (1, 1)
