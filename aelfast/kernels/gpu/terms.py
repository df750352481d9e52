# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The logits' gradients dS, from a few numbers for each row.

`terms` (count, padded rows) has a row's log-sum-exp in base 2; its weight in the loss, or g·expected; the
word whose dS would cancel; and that dS. Log-probabilities add the factor of log p, and a second word with its
dS. A padding row's probabilities are all zero.
"""

import triton
import triton.language as tl
from torch import Tensor

from aelfast.kernels.gpu.launch import floats
from aelfast.kernels.gpu.tiles import padded_count, whole_tiles

# What the gradient is of. For SOFT_EMBEDDING, the probabilities take the place of dS.
LOSS_WEIGHT, SOFT_WEIGHT, SOFT_EMBEDDING, LOG_PROBS = map(tl.constexpr, range(4))
NO_MASS = tl.constexpr(-1000.0)  # Its exp is 0, and unlike -inf it gives 0 when multiplied by that.


@triton.constexpr_function
def term_count(kind):
    return (4, 4, 1, 7)[kind]


def empty_terms(hidden: Tensor, kind: int) -> Tensor:
    return floats(hidden, term_count.fn(kind), padded_count(hidden.shape[0]))


@triton.jit
def store_terms(terms, slots, rows, values, mask):
    for i in tl.static_range(len(values)):
        value = values[i]
        if value.dtype.is_int():
            value = value.to(tl.int32).to(tl.float32, bitcast=True)
        tl.store(terms + i * whole_tiles(rows) + slots, value, mask)


@triton.jit
def open_terms(terms, slots, rows, KIND: tl.constexpr, WORDS_AXIS: tl.constexpr):
    """The terms of the rows in `slots`, shaped to broadcast along a tile's words."""
    known = ()
    for i in tl.static_range(term_count(KIND)):
        known += (tl.expand_dims(tl.load(terms + i * whole_tiles(rows) + slots), WORDS_AXIS),)
    return known


@triton.jit
def logit_gradients(logits, pulls, ids, known, spread, KIND: tl.constexpr):
    """`pulls` are an embedding's g·E[word], and `spread` is the loss's smoothing / V."""
    log_probs = logits - known[0]
    d_logits = tl.exp2(log_probs)
    if KIND == SOFT_WEIGHT:
        d_logits *= pulls - known[1]
    if KIND == LOSS_WEIGHT:
        d_logits = d_logits * known[1] - spread * known[1]
    if KIND == LOG_PROBS:
        d_logits *= known[1] + known[4] * tl.maximum(log_probs, NO_MASS)
        d_logits = tl.where(ids == known[5].to(tl.int32, bitcast=True), known[6], d_logits)
    if KIND != SOFT_EMBEDDING:
        d_logits = tl.where(ids == known[2].to(tl.int32, bitcast=True), known[3], d_logits)
    return d_logits
