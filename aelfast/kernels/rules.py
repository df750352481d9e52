"""The CPU's rules about sizes and instruction sets: which kernel a call gets, and within what error.

Those for a GPU are in `gpu/limits.py`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

BF16_SETS = ("avx512_bf16", "amx")  # They multiply bfloat16.
SEVEN_BIT_SETS = ("avx2", "avx512")  # They add pairs of 8-bit products in 16 bits, so a row gets 7 bits.
AVX2_SETS = ("avx2", "avx_vnni")
FLOAT_SETS = ("portable",)  # They have no 8-bit products.

# Each thread sums a gradient of the rows over its own words. This bounds the floats in all those sums.
PARTIAL_SUMS = 1 << 25
FEW_ROWS_FROM = 1 << 18  # The elements of the smallest weight that gains from the kernels for a few rows.
FEWEST_GRU_STEPS = 3  # Below this, packing a GRU's weights costs more than it saves.
SAVED_BYTES = 224_000_000  # Of the logits that `log_probs` keeps for its backward pass.

# Packed tables.
FEWEST_WORDS = 5000  # A smaller vocabulary has too little tail to gain from.
WIDEST = 1 << 16  # A longer sum of bytes could overflow.
MOST_K = 64  # For top-k. Beyond it, too many words are candidates.
FINEST_TOLERANCE = 0.001  # Under it, nearly every call would fall back.
AUTO_TOLERANCE = 0.003  # On float32 tables, where the hardware left no other choice of precision.
_LINE = 32  # A table's rows are zero-padded to whole cache lines.
_INT8 = ContextVar("int8", default=True)


def has_few_rows(hidden: Tensor, weight: Tensor, instruction_set: str) -> bool:
    """Whether they get the kernels of few_rows.h. Their last bits differ, so only calls with gradients do.

    For a frozen weight they pay at one row, unless the set's own matmul has a form for so few.
    """
    most = 8 if weight.requires_grad else int(hidden.requires_grad and instruction_set in AVX2_SETS)
    return hidden.shape[0] <= most and weight.numel() >= FEW_ROWS_FROM


def saved_rows(hidden: Tensor, words: int) -> int:
    """All the rows, or whole groups of 64. A logit is read back sooner than 128 float32 products sum."""
    if hidden.dtype != torch.float32 or hidden.shape[1] < 128:
        return 0
    return torch.sym_min(hidden.shape[0], SAVED_BYTES // (4 * words * 64) * 64)  # type: ignore[return-value]


def crowds_a_gru(data: Tensor, steps: int) -> bool:
    """With thousands of sequences torch's matmuls are at their peak, and it touches less new memory."""
    return data.dim() == 3 and data.shape[:2].numel() >= 4096 * steps


def allows_int8() -> bool:
    choice = os.environ.get("AELFAST_INT8") or "1"
    if choice not in ("0", "1"):
        raise ValueError(f"AELFAST_INT8 must be 0 or 1, not {choice!r}")
    return choice == "1" and _INT8.get()


@contextmanager
def allowing_int8(allowed: bool) -> Iterator[None]:
    """Unless `allowed`, this thread runs as it would under AELFAST_INT8=0."""
    token = _INT8.set(allowed and _INT8.get())
    try:
        yield
    finally:
        _INT8.reset(token)


def tolerances(dtype: torch.dtype, tolerance: float | None) -> tuple[float, float, float]:
    """The relative errors allowed in a result and in the gradient of an expected embedding, and the factor
    by which importance sampling may raise both where the logits are large."""
    if tolerance is not None:
        # The kernels get half of the variance: their errors are estimates, and by tiles a gradient has the
        # forward pass's error on top of its own.
        share = tolerance * 0.5**0.5
        return share, share, 1.0
    # Stock bfloat16 errs by at least 0.23% and 0.55%. These, added in quadrature to the dense kernels' own
    # error, stay under twice that. It also rounds every logit, by 2% of its probability at a size of 18.
    return (0.003, 0.007, 2.0) if dtype == torch.bfloat16 else (0.0, 0.0, 1.0)


def packs(weight: Tensor, tolerance: float | None) -> bool:
    words, width = weight.shape
    allowed = tolerances(weight.dtype, None)[0] if tolerance is None else tolerance
    return words >= FEWEST_WORDS and width <= WIDEST and allowed >= FINEST_TOLERANCE


def word_order(weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The ids from the likeliest to the rarest, or None if the bias does not tell. This affects only speed.

    A narrow model keeps the words' frequencies in its bias. A wide one has room for them in its weight.
    """
    if bias is None:
        return None
    values, ids = bias.float().sort(descending=True, stable=True)
    return ids if weight.shape[1] < 512 or values.softmax(0)[:1000].sum() > 0.5 else None


def head(instruction_set: str) -> int:
    """How many of the likeliest words are swept exactly, in whole tiles. It bounds the others' rounding."""
    return 2560 if instruction_set in SEVEN_BIT_SETS else 1280


def padded(table: Tensor) -> Tensor:
    """A copy of `table`."""
    return torch.cat([table, table.new_zeros(len(table), -table.shape[1] % _LINE)], 1)
