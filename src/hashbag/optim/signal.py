"""The gradient through which an optimizer speaks to `GradScaler`, if an overflow may be known elsewhere."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class SharedSignal(Tensor):
    """Asks the other ranks and the GPU when a scaler looks for one, so that no other run pays for that."""

    _agree: "weakref.WeakMethod[Callable[[], None]]"

    @classmethod
    def of(cls, tensor: Tensor, agree: Callable[[], None]) -> "SharedSignal":
        signal = tensor.as_subclass(cls)
        signal._agree = weakref.WeakMethod(agree)
        return signal

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.as_subclass(Tensor).clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            for gradient in args[0]:
                if isinstance(gradient, cls) and (agree := gradient._agree()):
                    agree()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})
