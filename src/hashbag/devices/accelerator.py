"""One accelerator, through the calls that torch's device modules have in common."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from hashbag import _engine
from hashbag.devices.crossing import Crossing


class Accelerator:
    """The one place that knows what kind it is."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._module: Any = torch.get_device_module(device)
        self.crossing = Crossing(self)

    @functools.cached_property
    def why_no_kernels(self) -> str:
        """Empty if tables can lie in its memory."""
        if self.device.type != "cuda" or torch.version.hip:
            return "hashbag has kernels for NVIDIA GPUs only"
        if _engine.BACK_END != "cuda":
            return "hashbag was built without CUDA; install it again with nvcc on the PATH"
        return _engine.why_unusable(self.device.index)

    @functools.cached_property
    def kernels(self) -> "_engine.Device | None":
        return None if self.why_no_kernels else _engine.Device(self.device.index)

    @property
    def has_streams(self) -> bool:
        """Apple's MPS has none."""
        return hasattr(self._module, "Stream")

    def make_current(self) -> None:
        """For a new thread, whose stream contexts would otherwise start the first device too."""
        self._module.set_device(self.device)

    def new_stream(self) -> Any:
        return self._module.Stream(self.device)

    def current_stream(self) -> Any:
        return self._module.current_stream(self.device)

    def using(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        return self._module.stream(stream)  # type: ignore[no-any-return]

    def pinned(self, size: int) -> Tensor:
        """Bytes of host memory that copies can use while the caller goes on."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def synchronize(self) -> None:
        """Waits for the current stream."""
        (self.current_stream() if self.has_streams else self._module).synchronize()

    def capturing(self) -> bool:
        """Whether this thread's work goes into a graph."""
        asks = getattr(self._module, "is_current_stream_capturing", None)
        return asks is not None and bool(asks())

    def follow_stream(self) -> int:
        """Has this thread's later kernels queue on torch's current stream, whose handle it returns."""
        handle: int = self.current_stream().cuda_stream
        _engine.set_stream(self.device.index, handle)
        return handle

    def collectives(self, backends: str) -> str | None:
        """Of a process group's `backends`, the one that should carry vectors from its memory, if any."""
        return "nccl" if self.device.type == "cuda" and "cuda:nccl" in backends else None

    def identity(self) -> str:
        """No other in the job has the same."""
        return str(self._module.get_device_properties(self.device).uuid)

    def capsule(self, tensor: Tensor | None) -> Any:
        """For the kernels. Unlike `__dlpack__`, this orders no streams."""
        return None if tensor is None else to_dlpack(tensor)


known: dict[torch.device, Accelerator] = {}


def accelerator_of(device: torch.device) -> Accelerator | None:
    """None for the CPU, and for "meta", which TorchRec programs ask for to put off allocation."""
    if device.type in ("cpu", "meta"):
        return None
    if device not in known:
        try:
            device = torch.empty(0, device=device).device  # now with its index
        except (AssertionError, ImportError, RuntimeError) as error:
            raise ValueError(
                f"hashbag cannot use the device {device}, since torch cannot: {error}"
            ) from error
        if device not in known:
            known[device] = Accelerator(device)
    return known[device]
