"""examples/ranks.py runs under torchrun, as docs/ranks.md says."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.ranks.pool import DEADLINE, LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples" / "ranks.py"


def test_the_example_learns_with_two_trainers_and_a_memory_rank():
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    done = subprocess.run(
        [sys.executable, "-m", *launcher, EXAMPLE, "--memory-ranks=1"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=2 * DEADLINE,
    )
    assert done.returncode == 0, done.stderr
    loss = re.search(r"loss (\S+), rows \[0, 0, 200\]", done.stdout)
    assert float(loss[1]) < 0.2  # guessing gives 0.69
