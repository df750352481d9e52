"""The gradient of chosen words' log-probabilities, for top-k and sampling."""

import torch
from torch import Tensor

from aelfast.kernels import reference
from aelfast.kernels.interface import Gradients
from aelfast.ops._registry import asked, through_formula
from aelfast.ops.linear_cross_entropy import cross_entropy


def gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    ids: Tensor,
    grad: Tensor,
    needs: list[bool],
) -> Gradients:
    """Gradients of (hidden, weight, bias), from `grad` (N, k) on the log-probabilities of `ids` (N, k)."""
    if torch.is_grad_enabled():
        return through_formula(
            lambda h, w, b: reference.logits(h, w, b, scale).log_softmax(1).gather(1, ids),
            (hidden, weight, bias),
            needs,
            grad,
        )
    if scale != 1.0:  # Scaling in 16 bits would round every logit.
        hidden, weight = hidden.to(grad.dtype) * scale, weight.to(hidden.dtype).to(grad.dtype)
        bias = None if bias is None else bias.to(grad.dtype) * scale
    # The first word's log-probability is minus a cross-entropy. The others differ from it by two logits.
    found = cross_entropy(hidden, weight, bias, ids[:, 0], -grad.sum(1), 0.0, True, needs, False)
    d_hidden, d_weight, d_bias = asked(found[1:], needs)
    shares = torch.cat([-grad[:, 1:].sum(1, keepdim=True), grad[:, 1:]], 1)
    if d_hidden is not None:
        d_hidden = (d_hidden + (shares[..., None] * weight[ids]).sum(1)) * scale
    if d_weight is not None:
        d_weight.index_add_(0, ids.flatten(), (shares[..., None] * hidden[:, None]).flatten(0, 1))
    if d_bias is not None:
        d_bias = d_bias.index_add(0, ids.flatten(), shares.flatten()) * scale
    return d_hidden, d_weight, d_bias
