# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""The options, applied to a tile of products: `reference.transform`, for logits in base 2.

An option that is not in use is None, and leaves no code. Bans and top-p need a whole row: see `rows`.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from aelfast.kernels.gpu.launch import dense
from aelfast.kernels.interface import Options

LOG2_E = tl.constexpr(math.log2(math.e))


def numbers_of(options: Options) -> tuple[float, float | None]:
    """A kernel's `scale` and `softcap`."""
    return options.scale, options.softcap or None


def seeds_of(options: Options) -> Tensor | None:
    return None if options.seeds is None else dense(options.seeds)


@triton.jit
def transform(products, biases, ids, words, seeds, scale, softcap):
    """The logits, and the soft cap's derivative.

    The words' `ids` and staged `biases`, and the rows' `seeds`, are shaped to broadcast against `products`.
    """
    logits, slopes = products * (scale * LOG2_E) + biases, 1.0
    if softcap is not None:
        limit = softcap * scale * LOG2_E
        bent = tanh(logits * (1 / limit))
        logits, slopes = tl.where(ids < words, bent * limit, float("-inf")), 1 - bent * bent
    if seeds is not None:
        logits -= scale * quick_log2(exponential(seeds, ids))
    return logits, slopes


@triton.jit
def tanh(x):
    """The card's own has 11 bits. The quotient cancels near zero, where the series takes over."""
    square, decay = x * x, tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    size = (1 - decay) / (1 + decay)
    return tl.where(square < 1 / 16, x * series, tl.where(x < 0, -size, size))


@triton.jit
def exponential(seeds, ids):
    """That of `reference.gumbel`. The large noise comes from near zero, where the series takes over."""
    bits = ids.to(tl.uint32) * 0x9E3779B9 + seeds.to(tl.uint32)
    bits = (bits ^ bits >> 16) * 0x21F0AAAD
    bits = (bits ^ bits >> 15 ^ (seeds >> 32).to(tl.uint32)) * 0x735A2D97
    uniform = tl.minimum((bits >> 1).to(tl.int32).to(tl.float32) * 2**-31 + 2**-32, 1 - 2**-24)
    series = 1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5))))
    return tl.where(uniform < 1 / 12, uniform * series, quick_log2(1 - uniform) * (-1 / LOG2_E))


@triton.jit
def quick_log2(x):
    """One instruction where `tl.log2` takes twenty. Near 1 it errs by up to 2^-22."""
    return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
