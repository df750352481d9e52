"""The sweeps of csrc/cuda/hopper. Emulated, they get fewer words."""

from collections import Counter

import pytest
import torch

import aelfast
from aelfast import kernels
from aelfast.kernels.gpu import hopper, tilings
from aelfast.kernels.gpu.hopper import Kind
from aelfast.kernels.interface import Options, Tables
from tests.accuracy import problem
from tests.gpu import checks
from tests.gpu.compiler import CARDS
from tests.gpu.conftest import EMULATED

BF16 = torch.bfloat16
MANY = 421 if EMULATED else 20_011


@pytest.mark.parametrize(
    ("card", "kind", "hidden", "width", "dtype", "softcap", "taken"),
    [
        ("sm_90", Kind.EMBEDDING, 200, 300, BF16, 0, True),
        ("sm_90", Kind.EMBEDDING_BACKWARD, 256, 256, BF16, 0, True),
        ("sm_90", Kind.LOSS_WEIGHT, 104, 104, BF16, 0, True),
        ("sm_90", Kind.EMBEDDING, 256, 300, BF16, 0, False),
        ("sm_90", Kind.EMBEDDING, 200, 298, BF16, 0, False),
        ("sm_90", Kind.LOSS, 32, 32, BF16, 0, False),
        ("sm_90", Kind.LOSS, 200, 200, torch.float16, 0, False),
        ("sm_90", Kind.LOSS, 200, 200, BF16, 30.0, False),
        ("sm_100", Kind.LOSS, 200, 200, BF16, 0, False),
    ],
)
def test_what_they_take(monkeypatch, card, kind, hidden, width, dtype, softcap, taken):
    monkeypatch.setattr(tilings, "card", lambda device: CARDS[card])
    monkeypatch.setattr(kernels, "has_hopper_sweeps", lambda device: True)
    rows, weight, embedding = (torch.empty(99, size, dtype=dtype) for size in (hidden, hidden, width))
    tables = Tables(weight, embedding, None, Options(softcap=softcap))
    assert (hopper.plan(kind, rows, tables) is not None) == taken


@pytest.fixture
def ran(device, monkeypatch):
    """How often each kind of sweep has been launched, alone or in a rollout."""
    if tilings.card(device.index).capability != (9, 0):
        pytest.skip("needs an H100 or an H200")
    from aelfast.kernels.gpu import extension

    if EMULATED:
        monkeypatch.setattr(kernels, "has_hopper_sweeps", lambda device: True)
    checks.fused(torch.empty(0, dtype=BF16, device=device))
    assert kernels.has_hopper_sweeps(device.index) and kernels.takes_rollout(device, BF16, 200, 300)
    kinds, call = Counter(), extension.call

    def counting(function, like, **arguments):
        kinds.update([arguments["kind"]] if "kind" in arguments else [])
        call(function, like, **arguments)

    monkeypatch.setattr(extension, "call", counting)
    return kinds


# At widths of 300 and 100, the odd rows are shifted.
@pytest.mark.parametrize(
    ("rows", "words", "hidden", "width", "shape"),
    [
        (1, 33, 200, 300, "long-tailed"),
        (64, MANY, 200, 300, "sharp"),
        (65, MANY, 208, 304, "flat"),
        (300, MANY, 192, 100, "long-tailed"),
        (129, 97, 256, 256, "sharp"),
    ],
)
def test_embedding(device, ran, rows, words, hidden, width, shape):
    checks.check_embedding(problem(rows, words, hidden, width, shape, BF16, device), temperature=0.7)
    assert ran[Kind.EMBEDDING] and ran[Kind.EMBEDDING_BACKWARD]


@pytest.mark.parametrize(
    ("rows", "words", "hidden", "shape", "smoothing"),
    [
        (70, 7, 200, "long-tailed", 0),
        (333, 2 * MANY, 200, "sharp", 0),
        (700, 99, 104, "flat", 0.1),
        (129, MANY, 256, "long-tailed", 0.1),
    ],
)
def test_loss(device, ran, rows, words, hidden, shape, smoothing):
    states, weight, _, bias = problem(rows, words, hidden, 4, shape, BF16, device)
    target = (words ** torch.rand(rows)).long().to(device) - 1
    target[::7] = -100
    checks.check_loss([states, weight, bias], target, label_smoothing=smoothing)
    assert ran[Kind.LOSS] and ran[Kind.LOSS_WEIGHT]


@pytest.mark.parametrize(("batch", "hard"), [(5, True), (130, False)])
def test_rollout_whose_rows_end_early(device, ran, batch, hard):
    inputs, noise = checks.rollout_inputs(batch, 3, MANY // 3, 200, 300, BF16, device)
    checks.check_rollout(inputs, noise, torch.randint(4, (batch,)).to(device), hard, end_id=0)
    assert ran[Kind.EMBEDDING] and ran[Kind.EMBEDDING_BACKWARD]


def test_banned_words_and_a_nan_row_stay_in_their_places(device, ran):
    hidden, weight, embedding, bias = problem(70, 299, 200, 300, "long-tailed", BF16, device)
    bias[:150], hidden[3, 0] = -torch.inf, torch.nan
    found = aelfast.approximate_embedding(hidden, weight, embedding, bias)
    exact = (hidden.double() @ weight.double().T + bias).softmax(1) @ embedding.double()
    torch.testing.assert_close(found.double(), exact, rtol=0.02, atol=0.02, equal_nan=True)
    assert ran[Kind.EMBEDDING]
