"""How the modules use a caller's layers.

A kernel reads a layer's weights, which is right only if calling the layer would do no more than its class's
formula. Any other layer, such as one with an adapter or a hook, is called.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from aelfast.kernels.interface import wide
from aelfast.ops._checks import ArgumentError

# These hooks compute a weight from other parameters, and leave the layer's input alone.
_WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm


def fusable(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `layer` is `kind`'s formula on its weights. If so, they are brought up to date."""
    if type(layer).forward is not kind.forward or "forward" in layer.__dict__:
        return False
    if (
        layer._forward_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
    ):
        return False
    if not layer._forward_pre_hooks:
        return True
    hooks = list(layer._forward_pre_hooks.values())
    if not all(isinstance(hook, _WEIGHT_HOOKS) for hook in hooks):
        return False
    for hook in hooks:
        hook(layer, ())
    return True


def _sizes(name: str, layer: Any, kind: str, first: str, second: str) -> tuple[int, int]:
    """Two attributes of `layer`, or of the layer that it wraps."""
    for inner in layer.modules() if isinstance(layer, nn.Module) else ():
        if hasattr(inner, first) and hasattr(inner, second):
            return getattr(inner, first), getattr(inner, second)
    raise ArgumentError(f"{name} must be an {kind}, not {type(layer).__name__}")


def projection_shape(projection: nn.Linear) -> tuple[int, int]:
    """(V, H)"""
    return _sizes("projection", projection, "nn.Linear", "out_features", "in_features")


def embedding_shape(embedding: nn.Embedding) -> tuple[int, int]:
    """(V, D)"""
    return _sizes("embedding", embedding, "nn.Embedding", "num_embeddings", "embedding_dim")


def table(embedding: nn.Embedding, device: torch.device) -> Tensor:
    """What `embedding` gives for each of its words, (V, D)."""
    if fusable(embedding, nn.Embedding):
        return embedding.weight
    return embedding(torch.arange(embedding_shape(embedding)[0], device=device))


def logits(projection: nn.Linear, hidden: Tensor) -> Tensor:
    """`projection(hidden)`, (..., V), in float32 at least."""
    with _WideLogits(projection_shape(projection)[0]):
        scores = projection(hidden)
    return scores.to(wide(scores.dtype))


class _WideLogits(TorchFunctionMode):
    """Runs every F.linear onto `words` columns in float32. Bfloat16 rounds GPT-2's logits by up to 0.5."""

    def __init__(self, words: int) -> None:
        super().__init__()
        self.words = words

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.linear:
            return self._linear(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.shape[0] != self.words:
            return F.linear(input, weight, bias)
        dtype = wide(input.dtype)
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
