"""Registration with torch.library, and what the ops' autograd formulas share."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from aelfast.kernels import exporting
from aelfast.kernels.interface import Gradients, Options, wide
from aelfast.ops import _formulas

_LIBRARY = torch.library.Library("aelfast", "FRAGMENT")
_PLAIN = Tensor, nn.Parameter


def is_plain(*args: Any) -> bool:
    """Whether `args` are ordinary tensors in an eager program, which no tracer, mode or profiler watches."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    ):
        return False
    for arg in args:
        kind = type(arg)  # isinstance is slow on what is no tensor.
        if (arg.is_meta or arg.is_neg()) if kind in _PLAIN else issubclass(kind, Tensor):
            return False
    return True


class Op:
    """`kernel`, whose annotations give the schema, as torch.ops.aelfast.<its name>.

    torch.library.custom_op would register it too, but imports the whole compiler on an op's first call. Plain
    calls skip the dispatcher, which would take longer than a small kernel does.

    A tuple from `kernel` may hold None for a gradient that nobody asked for: see `asked`.

    `kernel` may have a parameter `options`, which comes after all that get gradients. A plain call passes it
    on as it is, and the registered op has a parameter for each of its fields.
    """

    def __init__(self, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
        name = kernel.__name__.lstrip("_")
        names = list(inspect.signature(kernel).parameters)
        self.options_at = names.index("options") if "options" in names else None
        _LIBRARY.define(name + self._schema(kernel), tags=torch.Tag.pt2_compliant_tag)
        _LIBRARY.impl(name, partial(self._filled, kernel), "CompositeExplicitAutograd")
        torch.library.register_fake(f"aelfast::{name}", partial(self._filled, fake), lib=_LIBRARY)
        self.name, self.kernel = name, kernel
        self.registered = self.recorded = getattr(torch.ops.aelfast, name).default

    def __call__(self, *args: Any) -> Any:
        if not is_plain(*args):
            if exporting.to_onnx():
                return getattr(_formulas, self.name)(*args)
            return self.registered(*self._spread(args))
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return self.recorded(*args)
        return self.kernel(*args)

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        torch.library.register_autograd(
            self.registered,
            lambda ctx, *grads: self._spread(backward(ctx, *grads), [None] * len(Options._fields)),
            setup_context=lambda ctx, inputs, output: save(ctx, self._gathered(inputs), output),
            lib=_LIBRARY,
        )

        def forward(ctx: Any, *args: Any) -> Any:
            output = self.kernel(*args)
            save(ctx, args, output)
            return output if isinstance(output, Tensor) else tuple(output)

        def gradients(ctx: Any, *grads: Tensor) -> Any:
            return tuple(None if isinstance(found, list) else found for found in backward(ctx, *grads))

        # A list of tensors gets a list of gradients from `backward`, but one None from a Function.
        takes_list = "Tensor[]" in str(self.registered._schema)
        methods = {
            "forward": staticmethod(forward),
            "backward": staticmethod(gradients if takes_list else backward),
        }
        function: Any = type(
            self.kernel.__name__.title().replace("_", ""), (torch.autograd.Function,), methods
        )
        # Function.apply itself only adds support for transforms, which a plain call is not under.
        self.recorded = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def _spread(self, args: Sequence[Any], fields: Sequence[Any] | None = None) -> tuple[Any, ...]:
        """`args` with the options' fields, or with other `fields`, in the place of the options."""
        if (at := self.options_at) is None:
            return tuple(args)
        return *args[:at], *(args[at] if fields is None else fields), *args[at + 1 :]

    def _gathered(self, args: Sequence[Any]) -> tuple[Any, ...]:
        if (at := self.options_at) is None:
            return tuple(args)
        end = at + len(Options._fields)
        return *args[:at], Options(*args[at:end]), *args[end:]

    def _schema(self, kernel: Callable[..., Any]) -> str:
        signature = inspect.signature(kernel)
        fields = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
            for name, kind in Options.__annotations__.items()
        ]

        def prototype() -> None: ...

        parameters = self._spread(list(signature.parameters.values()), fields)
        vars(prototype)["__signature__"] = signature.replace(parameters=parameters)
        return torch.library.infer_schema(prototype, mutates_args=())

    def _filled(self, kernel: Callable[..., Any], *args: Any) -> Any:
        """A registered op cannot return None, so an empty tensor stands in for it."""
        found = kernel(*self._gathered(args))
        if isinstance(found, Tensor):
            return found
        return tuple(args[0].new_empty(0) if each is None else each for each in found)


def asked(gradients: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
    """An op's `gradients`, with None for those that were not needed."""
    return tuple([gradients[index] if need else None for index, need in enumerate(needs)])


def zero_gradients(inputs: Sequence[Any], needs: Sequence[bool]) -> Gradients:
    """What a backward op gives when there is no row, and the shapes that it gives a tracer."""
    return tuple(
        like.new_zeros(like.shape) if need else None for like, need in zip(inputs, needs, strict=True)
    )


def through_formula(
    formula: Callable[..., Any], inputs: Sequence[Tensor | None], needs: Sequence[bool], upstream: Any
) -> Gradients:
    """Gradients that can be differentiated again, as create_graph=True asks, from the plain `formula`.

    As in the kernels, matrices are rounded to the dtype of the first input, and the arithmetic is wide.
    """
    # Aliases keep the two roles of a tied table apart.
    aliases = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need and alias is not None]
    dtype = cast(Tensor, inputs[0]).dtype
    widened = [x if x is None else (x.to(dtype) if x.dim() > 1 else x).to(wide(dtype)) for x in aliases]
    with torch.autocast(wanted[0].device.type, enabled=False):
        found = iter(
            torch.autograd.grad(formula(*widened), wanted, upstream, create_graph=True, allow_unused=True)
        )
    return tuple(next(found) if need else None for need in needs)
