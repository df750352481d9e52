"""The gradient of chosen words' log-probabilities, for top-k and sampling."""

import torch
from torch import Tensor

from aelfast.kernels import reference
from aelfast.kernels.interface import Gradients, Options
from aelfast.ops._registry import asked, through_formula
from aelfast.ops.linear_cross_entropy import cross_entropy


def gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    ids: Tensor,
    grad: Tensor,
    needs: list[bool],
) -> Gradients:
    """Gradients of (hidden, weight, bias), from `grad` (N, k) on the log-probabilities of `ids` (N, k)."""
    if torch.is_grad_enabled():
        return through_formula(
            lambda h, w, b: reference.logits(h, w, b, options).log_softmax(1).gather(1, ids),
            (hidden, weight, bias),
            needs,
            grad,
        )
    # The first word's log-probability is minus a cross-entropy. The others differ from it by two logits.
    found = cross_entropy(hidden, weight, bias, options, ids[:, 0], -grad.sum(1), 0.0, True, needs, False)
    d_hidden, d_weight, d_bias = asked(found[1:], needs)
    words = weight[ids].to(hidden.dtype)
    scores = (words * hidden[:, None].to(grad.dtype)).sum(2) + (0 if bias is None else bias[ids])
    shares = torch.cat([-grad[:, 1:].sum(1, keepdim=True), grad[:, 1:]], 1) * reference.slope(scores, options)
    if d_hidden is not None:
        d_hidden = d_hidden + (shares[..., None] * words).sum(1)
    if d_weight is not None:
        d_weight.index_add_(0, ids.flatten(), (shares[..., None] * hidden[:, None]).flatten(0, 1))
    if d_bias is not None:
        d_bias = d_bias.index_add(0, ids.flatten(), shares.flatten())
    return d_hidden, d_weight, d_bias
