"""A test that takes one of these devices runs in other processes, since the stand-in cannot be uninstalled.

`accelerator` has no kernels of ours, and `gpu` has. Both are a real GPU if there is one, and otherwise the
stand-in, whose kernels are the emulator's. `cuda` is a real GPU only. `ranks(n)` marks a test of n processes.
"""

import inspect

import pytest
import torch
import torch.distributed as dist

from hashbag import _engine
from hashbag.devices import accelerator as accelerators
from tests.devices import standin
from tests.ranks.pool import Pool

KINDS = ("accelerator", "gpu", "cuda")


def _lack(kind):
    if torch.cuda.is_available():
        return "" if kind == "accelerator" or _engine.BACK_END == "cuda" else "hashbag was built without CUDA"
    if kind == "cuda":
        return "there is no GPU"
    if not standin.AVAILABLE:
        return "there is no GPU, and this torch takes no device that is written in Python"
    if kind == "gpu" and _engine.BACK_END != "emulated":
        return "there is no GPU, and hashbag was built without HASHBAG_EMULATOR=1"
    return ""


def _device(kind):
    if not torch.cuda.is_available():
        return standin.install(kernels=kind == "gpu")
    device = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    accelerators.known[device] = accelerators.Accelerator(device)
    if kind == "accelerator":
        accelerators.known[device].why_no_kernels = "hashbag has kernels for NVIDIA GPUs only"
    return device


def _run(function, kind, arguments):
    function(**arguments, **{kind: _device(kind)})


@pytest.fixture(scope="package")
def pools(tmp_path_factory):
    started = {}

    def pool(size):
        if size not in started or started[size].closed:
            started[size] = Pool(size, tmp_path_factory.mktemp("ranks"))
        return started[size]

    yield pool
    for each in started.values():
        each.close()


def _fixture(kind):
    @pytest.fixture(name=kind)
    def fixture(pools):
        if reason := _lack(kind):
            pytest.skip(reason)
        return pools

    return fixture


accelerator, gpu, cuda = map(_fixture, KINDS)


def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    kind = next((kind for kind in KINDS if kind in arguments), None)
    if kind is None:
        return None
    ranks = pyfuncitem.get_closest_marker("ranks")
    arguments.pop(kind)(ranks.args[0] if ranks else 1).run(_run, pyfuncitem.obj, kind, arguments)
    return True
