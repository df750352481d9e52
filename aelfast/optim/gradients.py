"""Gradients that may be sparse."""

from collections.abc import Iterable

import torch
from torch import Tensor


def coalesce(gradient: Tensor) -> Tensor:
    """A sparse `gradient` with each row once, in ascending order. Any other is returned as it is."""
    if not gradient.is_sparse:
        return gradient
    if gradient.sparse_dim() > 1:
        return gradient.to_dense().to_sparse(1)
    # Autograd forgets that a gradient was coalesced. Looking is quicker than sorting and copying it.
    if gradient.is_coalesced() or bool((gradient._indices()[0].diff() > 0).all()):
        return gradient._coalesced_(True)
    return gradient.coalesce()


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The norm of all the gradients as one vector. Sparse ones are coalesced on the way."""
    vectors = []
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = gradient = coalesce(parameter.grad)
            values = (gradient.values() if gradient.is_sparse else gradient).reshape(-1)
            vectors.append(values.float() if values.dtype.itemsize < 4 else values)
    if not (vectors and vectors[0].is_cpu):
        return torch.nn.utils.get_total_norm(vectors)
    squares = [torch.dot(values, values) for values in vectors]  # On a CPU it is quicker than a norm.
    return torch.stack([square.to(squares[0]) for square in squares]).sum().sqrt()


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """As torch.nn.utils.clip_grad_norm_, which refuses sparse gradients. Returns the norm before clipping."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    norm = gradient_norm(parameters)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in (parameter.grad for parameter in parameters):
        if gradient is not None:
            (gradient.values() if gradient.is_sparse else gradient).mul_(factor.to(gradient.device))
    return norm
