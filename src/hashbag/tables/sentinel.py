"""The one parameter that stands for a collection's tables in `model.parameters()`."""

import array
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from hashbag.devices.accelerator import Accelerator

# Small enough to add nothing to a norm, large enough to stay a normal number after any unscaling.
_MARK = 2.0**-60


def watched_scalar(value: float) -> tuple["array.array[float]", Tensor]:
    """A tensor of one element, and the array behind it, which is far quicker to read and write."""
    memory = array.array("f", [value])
    with torch.inference_mode(False):
        return memory, torch.frombuffer(memory, dtype=torch.float32)


def _ignore(gradient: Tensor | None) -> Tensor | None:
    """Keeps a penalty over all parameters, for example, from adding to the mark."""
    return None if gradient is None else torch.zeros_like(gradient)


class Sentinel:
    """Gives the parameter a marked gradient, to learn what torch does to the model's gradients."""

    def __init__(self, parameter: torch.nn.Parameter) -> None:
        self.parameter = parameter
        self._value, self._mark = watched_scalar(0.0)
        wanted = parameter.requires_grad
        self.hook = parameter.requires_grad_(True).register_hook(_ignore)
        parameter.requires_grad_(wanted)

    def mark(self) -> None:
        self._value[0] = _MARK
        self.parameter.grad = self._mark

    def cleared(self) -> bool:
        """Whether some `zero_grad()` of torch's has run since the mark."""
        return self.parameter.grad is None or self._factor() == 0

    def scaled(self, unscale: float = 1.0) -> bool:
        """Whether the model's gradients were multiplied by anything but `unscale` since the mark."""
        factor = self._factor()
        return factor not in (0, 1) and not math.isclose(factor, unscale, rel_tol=1e-5)

    def _factor(self) -> float:
        gradient = self.parameter.grad
        if gradient is not None and gradient is not self._mark:  # replaced, as by `p.grad = p.grad / 8`
            self._value[0] = gradient.item()
        return self._value[0] / _MARK


class RemoteSentinel(Sentinel):
    """On an accelerator, where a read waits: it reads the mark only once torch has counted an edit of it."""

    def __init__(self, parameter: torch.nn.Parameter, accelerator: "Accelerator") -> None:
        super().__init__(parameter)
        self._accelerator = accelerator
        with torch.inference_mode(False):
            self._mark = torch.zeros_like(parameter)
        self._version = self._mark._version

    def mark(self) -> None:
        self._mark.fill_(_MARK)
        self._version = self._mark._version
        super().mark()

    def _factor(self) -> float:
        gradient = self.parameter.grad
        edited = gradient is not self._mark or self._mark._version != self._version
        if gradient is not None and edited and not self._accelerator.capturing():
            self._value[0], self._version = gradient.item(), self._mark._version
        return self._value[0] / _MARK
