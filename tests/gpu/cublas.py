"""Gives the CPU the 16-bit products with float32 results that torch has only on CUDA."""

import torch

LIBRARY = torch.library.Library("aten", "IMPL")


def addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    assert left.dtype == right.dtype and total.dtype == out.dtype == out_dtype == torch.float32
    return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)


def mm(left, right, out_dtype):
    out = left.new_empty(len(left), right.shape[1], dtype=out_dtype)
    return addmm(out, left, right, out_dtype, beta=0, out=out)


LIBRARY.impl("mm.dtype", mm, "CPU")
LIBRARY.impl("addmm.dtype_out", addmm, "CPU")
