"""A user's whole program, for tests of what happens across hosts and when an interpreter exits.

`python -m tests.ranks.program FOLDER WORLD MEMORY_RANKS ENDING RANK...` forks each RANK once the slow imports
are done, and fails if one does. A rank that comes to its end saves its outcome as FOLDER/RANK.pt.
"""

import contextlib
import gc
import os
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

import hashbag as hb
from tests.ranks import workload
from tests.ranks.job import Job
from tests.ranks.pool import DEADLINE


def train(job):
    model = job.distribute(workload.Model(job.tables()))
    optimizers = workload.optimizers(model)
    if job.rank is not None and job.rank >= job.trainers:
        hb.serve(model, optimizers)
        return
    job.train(model, optimizers, job.batches(3))
    job.note_state(model, optimizers)
    job.train(model, optimizers, job.batches(2))  # the program ends with an update under way


def run_rank(folder, job, ending):
    torch.set_num_threads(1)
    torch.manual_seed(job.rank)
    timeout = timedelta(seconds=2 * DEADLINE)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, job.ranks, job.rank)
    train(job)
    torch.save((job.shared_notes, job.own_notes, None), f"{folder}/{job.rank}.pt")
    if ending == "destroy":
        dist.destroy_process_group()


def main(folder, world, memory_ranks, ending, *ranks):
    gc.freeze()  # spares each rank a second at its exit
    children = []
    for rank in ranks:
        children.append(os.fork())
        if children[-1] == 0:
            return run_rank(folder, Job(int(world), int(memory_ranks), prefetch=True, rank=int(rank)), ending)
    codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    return f"the ranks' exit codes are {codes}" if any(codes) else None


@contextlib.contextmanager
def started(folder, job, ending, ranks, interface, prefix=()):
    """The running program, whose output is one pipe. None of its processes outlives the block."""
    arguments = [folder, job.ranks, job.memory_ranks, ending, *ranks]
    with subprocess.Popen(
        [*prefix, sys.executable, "-m", __name__, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": interface},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process):
    output, _ = process.communicate(timeout=DEADLINE)
    assert process.returncode == 0, output
    assert "Traceback" not in output, output


def outcomes(folder, job):
    """The trainers' outcomes, provided that every rank came to its end."""
    return [torch.load(folder / f"{rank}.pt") for rank in range(job.ranks)][: job.trainers]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
