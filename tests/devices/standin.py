"""An accelerator for machines that have none: a device of torch's own, whose memory is host memory.

It is stricter than hardware. Fresh memory holds NaNs, a side stream's copies happen only once they are waited
for, and one that has not waited for the main stream's writes raises. Installing it lasts for the process.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import threading

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.dlpack import to_dlpack

from hashbag import _engine
from hashbag.devices import accelerator

AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
aten = torch.ops.aten
_clock = itertools.count(1)
_local = threading.local()
_lock = threading.RLock()
waits = []
"""Each time that the host waited for the main stream."""


class Stream:
    def __init__(self, device=None):
        self.queued, self.done, self.sees = [], 0, 0

    def wait_stream(self, other):
        assert other is MAIN
        self.sees = next(_clock)
        waits.append("a copy to the host")

    def record_event(self):
        return Event(self, len(self.queued))

    def wait_event(self, event):
        event.synchronize()

    def synchronize(self):
        if self is MAIN:
            waits.append("synchronize")
        self.record_event().synchronize()


class Event:
    def __init__(self, stream, position):
        self.stream, self.position = stream, position

    def query(self):
        return self.stream.done >= self.position

    def synchronize(self):
        with _lock, torch.inference_mode():
            stream = self.stream
            while not self.query():
                (to, source), stream.queued[stream.done] = stream.queued[stream.done], None
                to.copy_(source)
                stream.done += 1


MAIN = Stream()


class Module(backend_registration._DummyBackendModule if AVAILABLE else object):
    Stream = Stream

    def set_device(self, device):
        assert torch.device("standin", getattr(device, "index", device)).index == 0

    def synchronize(self, device=None):
        MAIN.synchronize()

    def current_stream(self, device=None):
        return getattr(_local, "stream", MAIN)

    @contextlib.contextmanager
    def stream(self, stream):
        before, _local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            _local.stream = before


def _memory(value):
    return value.memory if isinstance(value, Remote) else value


def _spoiled(memory):
    return memory.fill_(float("nan") if memory.is_floating_point() else 0x7F)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, memory):
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            memory.shape,
            memory.stride(),
            memory.storage_offset(),
            dtype=memory.dtype,
            device="standin:0",
        )
        self.memory, self.written = memory, next(_clock)
        return self

    def __repr__(self):
        return f"Remote({self.memory})"

    def __deepcopy__(self, memo):
        _, (memory, *rest) = self.__reduce_ex__(0)
        return memo.setdefault(id(self), _rebuilt(memory.clone(), *rest))

    def __reduce_ex__(self, protocol):
        return _rebuilt, (self.memory, hasattr(self, "_is_param"), self.requires_grad)

    def record_stream(self, stream):
        assert stream is MAIN

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if operation is aten.copy_.default:
            return _copy(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"{operation} was given tensors on two devices")
        leaves = "device" in kwargs and kwargs["device"].type == "cpu"
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if leaves or operation is aten._local_scalar_dense.default:
            waits.append(str(operation))
        result = operation(*tree_map(_memory, args), **tree_map(_memory, kwargs))
        if operation._schema.is_mutable and isinstance(result, torch.Tensor):
            return kwargs.get("out", args[0])
        result = result if leaves else tree_map(lambda x: Remote(x) if torch.is_tensor(x) else x, result)
        if operation.is_view:
            for view in tree_leaves(result):
                view.written = args[0].written
        return result


def _rebuilt(memory, is_parameter, requires_grad):
    return torch.nn.Parameter(Remote(memory), requires_grad) if is_parameter else Remote(memory)


def _copy(to, source, non_blocking=False):
    stream = getattr(_local, "stream", MAIN)
    if stream is MAIN or not non_blocking:
        if to.is_cpu or (source.is_cpu and not non_blocking):
            waits.append("a blocking copy")
        _memory(to).copy_(_memory(source))
        return to
    if isinstance(source, Remote) and source.written > stream.sees:
        raise RuntimeError("a side stream reads what the main stream may not have written yet")
    with _lock:
        stream.queued.append((_spoiled(_memory(to)), _memory(source)))
    return to


class StandIn(accelerator.Accelerator):
    """With `kernels`, its tables are the CUDA emulator's."""

    def __init__(self, device, kernels):
        super().__init__(device)
        self.why_no_kernels = "" if kernels else "hashbag has kernels for NVIDIA GPUs only"
        self.capture = 0

    def pinned(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def capturing(self):
        return bool(self.capture)

    def follow_stream(self):
        _engine.set_stream(0, self.capture)
        return self.capture

    def collectives(self, backends):
        return "gloo"

    def identity(self):
        return str(os.getpid())

    def capsule(self, tensor):
        assert tensor is None or isinstance(tensor, Remote), "the kernels were given host memory"
        return None if tensor is None else to_dlpack(tensor.memory)


def control(name, *arguments):
    """Calls a function of controls.cpp."""
    function = getattr(ctypes.CDLL(_engine.__file__), f"hashbag_{name}")
    function.restype = ctypes.c_size_t
    return function(*map(ctypes.c_size_t, arguments))


@functools.cache
def _register():
    backend_registration._setup_privateuseone_for_python_backend("standin", Module())
    library = torch.library.Library("aten", "IMPL")

    def empty(size, dtype=None, **_):
        return Remote(_spoiled(torch.empty(size, dtype=dtype)))

    def empty_strided(size, stride, dtype=None, **_):
        return Remote(_spoiled(torch.empty_strided(size, stride, dtype=dtype)))

    library.impl("empty.memory_format", empty, "PrivateUse1")
    library.impl("empty_strided", empty_strided, "PrivateUse1")
    library.impl("_copy_from", lambda source, to, non_blocking=False: _copy(to, source), "PrivateUse1")
    return library


def install(kernels):
    """Returns the device."""
    assert not kernels or _engine.BACK_END == "emulated"
    _register()
    device = torch.device("standin", 0)
    accelerator.known[device] = StandIn(device, kernels)
    return device
