"""Runs a command as several local ranks through torch's launcher, listening on loopback only."""

import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from hashbag.trainer.failure import Failure
from hashbag.trainer.join import LAUNCHER, Noticeboard

_LOOPBACK = "127.0.0.1"
# Unlike `-m hashbag`, it finds modules where this process does, and Ctrl-C while torch loads is silent.
_RANK_PROGRAM = (
    "import sys; sys.path[0] = {path!r}; import signal; signal.signal(signal.SIGINT, signal.SIG_DFL); "
    "from hashbag.cli import main; main()"
)


def launch(arguments: Sequence[str], processes: int) -> None:
    """Runs `hashbag` with these arguments on each rank, and returns or raises once all have ended."""
    store = loopback_store()
    # The launcher expands `$` in arguments.
    command = [a.replace("$", "$$") for a in ("-c", _RANK_PROGRAM.format(path=sys.path[0]), *arguments)]
    try:
        with _surroundings():
            elastic_launch(_config(processes, store.port), sys.executable)(*command)
    except ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        raise Noticeboard(store).read() or _death(statuses) from None
    except SignalException as error:
        raise SystemExit(128 + error.sigval) from None


@contextmanager
def _surroundings() -> Iterator[None]:
    """Sets the environment that the ranks inherit, and silences the launcher."""
    before = os.environ.copy()
    # Torch makes temporary folders as it loads, which a rank that is stopped would leave behind.
    with tempfile.TemporaryDirectory(prefix="hashbag-", ignore_cleanup_errors=True) as folder:
        os.environ["TMPDIR"] = folder
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        os.environ[LAUNCHER] = f"{os.getpid()}:{folder}"
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)
            os.environ.clear()
            os.environ.update(before)


def loopback_store() -> Any:
    """Left to itself a TCPStore listens on every interface, whatever its host name.

    The launcher's static rendezvous asks for a multi-tenant store on the same port, and so gets this one.
    """
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(  # type: ignore[attr-defined]
        _LOOPBACK,
        port,
        is_master=True,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=False,  # In torch 2.6, libuv's server cannot take over a socket.
    )


def _config(processes: int, port: int) -> LaunchConfig:
    options: dict[str, Any] = {}
    # The launcher would undo `nohup`. Older versions cannot be told otherwise.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN and hasattr(LaunchConfig, "signals_to_handle"):
        options["signals_to_handle"] = "SIGTERM,SIGINT,SIGQUIT"
    return LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id="hashbag",
        rdzv_backend="static",
        rdzv_endpoint=f"{_LOOPBACK}:{port}",
        rdzv_configs={"rank": 0},
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        **options,
    )


def _death(statuses: Mapping[int, int]) -> Failure:
    """Names the rank that ended the job without a word, given exit statuses in the order they were seen."""
    # The others exit when they lose it, or get SIGTERM from the launcher.
    rank = min(statuses, key=lambda rank: (statuses[rank] > 0, statuses[rank] == -signal.SIGTERM))
    status = statuses[rank]
    if status > 0:
        return Failure(f"rank {rank} exited with status {status}, so all ranks were stopped", status=1)
    hint = "; the system may have run out of memory" * (status == -signal.SIGKILL)
    return Failure(f"rank {rank} was killed by signal {-status}, so all ranks were stopped{hint}", status=1)
