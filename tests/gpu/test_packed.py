"""The sweeps over packed tables, called as a rollout's step calls them."""

import pytest
import torch
import triton

from aelfast.kernels import packing, reference
from aelfast.kernels.gpu import packed, sweeps
from aelfast.kernels.gpu.backward import backward_sweep
from aelfast.kernels.gpu.forward import forward_sweep
from aelfast.kernels.interface import Tables
from aelfast.ops.approximate_embedding import soft_embed
from tests.accuracy import assert_accurate, with_gradients
from tests.tables import HIDDEN, KINDS, make_tables

WORDS = 2500


class OnPack:
    """Stands in for a sweep's kernel, and hands it a pack."""

    def __init__(self, kernel, pack):
        self.kernel, self.pack = kernel, pack

    def __getitem__(self, grid):
        def launch(*args, **options):
            self.marks = torch.full((triton.cdiv(WORDS, options["WORDS"]),), -1).to(self.pack[1])
            self.kernel[grid](
                *args, **options, pack=(self.pack[0], self.pack[1].view(torch.float32), self.marks)
            )

        return launch


def check(kind, device, monkeypatch, spoil=lambda notes: None):
    """Returns the shares of the tiles that the forward and the backward sweep took exactly."""
    weight, embedding, bias = (table.to(device, torch.bfloat16) for table in make_tables(kind, WORDS))
    order = packing.by_prior(bias, weight)
    tables = Tables(weight[order], embedding[order], bias[order], 1.0)
    pack = packed.pack(*tables[:2])
    spoil(pack[1].view(torch.float32))
    kernels = OnPack(forward_sweep, pack), OnPack(backward_sweep, pack)
    monkeypatch.setattr(sweeps, "forward_sweep", kernels[0])
    monkeypatch.setattr(sweeps, "backward_sweep", kernels[1])

    def formula(rows):
        return reference.approximate_embedding(rows, *(table.to(rows) for table in tables[:3]), 1.0)

    hidden = [(torch.randn(9, HIDDEN) * 0.5).to(weight)]
    ours = with_gradients(lambda rows: soft_embed(rows, *tables)[0].to(rows.dtype), hidden)
    assert_accurate(ours, with_gradients(formula, hidden), with_gradients(formula, hidden, torch.float64))
    return [float((kernel.marks >= 0).float().mean()) for kernel in kernels]


@pytest.mark.parametrize("kind", KINDS)
def test_any_tables(device, monkeypatch, kind):
    exact = check(kind, device, monkeypatch)
    if kind == "long-tailed":
        assert min(exact) > 0 and max(exact) < 0.6
    if kind == "flat":
        assert min(exact) > 0.9


def test_the_marks_matter(device, monkeypatch):
    with pytest.raises(AssertionError, match="error"):
        check("flat", device, monkeypatch, lambda notes: notes[3::2].fill_(-100))
