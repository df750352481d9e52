"""Lets torch.compile trace one subclass of nn.GRU.

It refuses every nn.GRU unless `torch._dynamo.config.allow_rnn` is set, which would also make it unroll
torch's own recurrences. So that flag is set only while it takes in a module of the given class.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from torch import nn

_BUILDER = "torch._dynamo.variables.builder"


def allow_in_compiler(kind: type[nn.Module]) -> None:
    """Importing the compiler takes a second, so this waits until something else does."""
    if _BUILDER in sys.modules:
        _allow(kind, sys.modules[_BUILDER])
    else:
        sys.meta_path.insert(0, _AfterImport(partial(_allow, kind)))


def _allow(kind: type[nn.Module], builder: Any) -> None:
    # This runs inside torch's import, which must not fail if a later release renames the method.
    if (wrap := getattr(getattr(builder, "VariableBuilder", None), "wrap_module", None)) is None:
        return

    @wraps(wrap)
    def wrap_module(self: Any, value: nn.Module) -> Any:
        if not isinstance(value, kind):
            return wrap(self, value)
        with builder.config.patch(allow_rnn=True):
            return wrap(self, value)

    builder.VariableBuilder.wrap_module = wrap_module


class _AfterImport:
    """An import finder that calls `action` on the compiler's module once that has run."""

    def __init__(self, action: Callable[[Any], None]) -> None:
        self.action = action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _BUILDER else None
        if spec is not None:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), self.action(module))
        return spec
