"""The tensors that go into and come out of a lookup, with TorchRec's constructors and accessors."""

from hashbag.jagged.jagged_tensor import JaggedTensor
from hashbag.jagged.keyed_jagged_tensor import KeyedJaggedTensor
from hashbag.jagged.keyed_tensor import KeyedTensor

__all__ = ["JaggedTensor", "KeyedJaggedTensor", "KeyedTensor"]
