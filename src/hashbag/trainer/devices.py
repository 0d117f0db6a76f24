"""Which device each rank of a run takes, and what joins the ranks."""

import os

import torch

from hashbag.trainer.failure import Failure
from hashbag.trainer.team import Team


def backend_for(device: str, memory_ranks: int, rank: int, size: int) -> str:
    """A memory rank needs no GPU, and takes part in no collective of NCCL's."""
    on_gpu = device.partition(":")[0] == "cuda" and rank < size - memory_ranks
    return "cpu:gloo,cuda:nccl" if on_gpu and torch.cuda.is_available() else "gloo"


def choose_device(name: str, team: Team) -> torch.device:
    """Makes it the current one."""
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise Failure(f"--device {name}: {error}") from error
    if device.type == "cpu" or not team.trains:
        return torch.device("cpu")
    if device.index is not None and team.trainers > 1:
        raise Failure(f"--device {name}: each trainer needs its own, so pass --device {device.type}")
    index = int(os.environ["LOCAL_RANK"]) if team.trainers > 1 else device.index or 0
    module = getattr(torch, device.type, None)
    count = module.device_count() if module and hasattr(module, "device_count") else 0
    if index >= count:
        raise Failure(
            f"--device {name}: this needs {device.type}:{index}, but torch finds {count} such devices"
        )
    if module and hasattr(module, "set_device"):
        module.set_device(index)
    return torch.device(device.type, index)
