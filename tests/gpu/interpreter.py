"""Triton's interpreter, mended. Import this first, in a process of its own: it changes what `jit` makes."""

import os
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

_cast = InterpreterBuilder.cast_impl
_patch_tensor = interpreter._patch_lang_tensor
_call = InterpretedFunction.__call__
_called = set()


def widen(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def cast(self, source, target):
    """The stock cast to bfloat16 does not round to nearest."""
    if source.dtype.scalar == tl.bfloat16:
        return _cast(self, TensorHandle(widen(source), tl.float32), target)
    if target.scalar != tl.bfloat16:
        return _cast(self, source, target)
    values = widen(source)
    bits = values.view(np.uint32)
    rounded = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def dot(self, left, right, total, *_):
    """The stock product takes bfloat16's bits for integers."""
    return TensorHandle(widen(left) @ widen(right) + total.data, tl.float32)


def assembly(self, text, constraints, values, *_):
    """The stock interpreter has none."""
    assert text.startswith("lg2.approx")
    return SimpleNamespace(get_result=lambda _: TensorHandle(np.log2(values[0].data), tl.float32))


def patch_tensor(tensor, scope):
    """With Triton 3.6 and NumPy 2.4, a loop's bound cannot be a tensor."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def call(self, *args, **kwargs):
    """The stock call patches the whole language each time, which takes most of a run."""
    if self in _called:
        return self.rewrite()(*args, **kwargs)
    _called.add(self)
    return _call(self, *args, **kwargs)


InterpretedFunction.__call__ = call
InterpreterBuilder.cast_impl = cast
InterpreterBuilder.create_dot = dot
InterpreterBuilder.create_inline_asm = assembly
interpreter._patch_lang_tensor = patch_tensor
np.seterr(all="ignore")  # Infinities and NaNs are meant.
