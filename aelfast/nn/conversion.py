"""Our GRU in a model that is already built."""

import warnings
from functools import cache
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from aelfast.nn.gru import GRU

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model) -> Model:
    """Make each nn.GRU in `model`, itself included, an `aelfast.nn.GRU`. Returns `model`.

    Only a module's class changes, so its parameters, hooks and ties, and every reference to it, stay.
    A GRU with a `forward` of its own is left as it is, with a warning.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    for name, module in model.named_modules():
        if not isinstance(module, nn.GRU) or isinstance(module, GRU):
            continue
        kind: Any = type(module)
        if kind.forward is not nn.GRU.forward or "forward" in vars(module):
            warnings.warn(
                f"{name or 'the model'} ({kind.__name__}) has a forward of its own, so it was not converted; "
                "derive its class from aelfast.nn.GRU instead",
                stacklevel=2,
            )
        elif parametrize.is_parametrized(module):
            # torch keeps such weights as properties of a last subclass, which it drops along with them.
            base = _converted(parametrize.type_before_parametrizations(module))
            module.__class__ = type(kind.__name__, (base,), dict(vars(kind)))
        else:
            module.__class__ = _converted(kind)
    return model


@cache
def _converted(kind: type) -> type[nn.GRU]:
    """`kind`, with our GRU in the place of torch's among its bases."""
    if kind is nn.GRU:
        return GRU

    def reduce(self: nn.GRU, _: int) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and this one has the name of `kind`.
        return _blank, (kind,), self.__getstate__()

    return type(kind.__name__, (kind, GRU), {"__reduce_ex__": reduce, "__module__": kind.__module__})


def _blank(kind: type) -> nn.GRU:
    return object.__new__(_converted(kind))
