"""The loss's gradients, whose tiles of rare words some CPUs multiply in 8 bits."""

import pytest
import torch
import torch.nn.functional as F

import aelfast
from aelfast import kernels
from tests.accuracy import check_against_formula, error, with_gradients
from tests.ops.test_options_accuracy import log_probs_formula
from tests.paths import assert_int8, int8_share, multiplies_bf16_and_int8, start_counting
from tests.tables import KINDS, make_tables

WORDS, HIDDEN = 3003, 77
UNSUITED = "sharp", "shuffled", "no bias"  # These have a likely word in every tile.


def problem(kind, device, rows):
    if device != "cpu" or not multiplies_bf16_and_int8():
        pytest.skip("this back end has no 8-bit matmul")
    if kernels.native.instruction_set() == "amx":
        pytest.skip("AMX multiplies every tile in bfloat16")
    start_counting()
    weight, _, bias = make_tables(kind, WORDS, HIDDEN)
    order = bias.argsort(descending=True)  # As a vocabulary is.
    inputs = [x.bfloat16() for x in (torch.randn(rows, HIDDEN) * 0.4 + 0.2, weight[order], bias[order])]
    return inputs, F.linear(*inputs).float().softmax(1)


def losses(target, **options):
    return (
        lambda x, w, b: aelfast.linear_cross_entropy(x, w, target, linear_bias=b, **options),
        lambda x, w, b: F.cross_entropy(F.linear(x, w, b), target, **options),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_any_tables(device, kind):
    inputs, probabilities = problem(kind, device, 330)
    drawn = probabilities.multinomial(1)[:, 0]
    check_against_formula(*losses(drawn.where(torch.arange(330) % 50 > 0, -100)), inputs)
    check_against_formula(*losses(probabilities.argmax(1), reduction="none"), inputs)
    if kind != "banned":
        check_against_formula(*losses(torch.randint(WORDS, (330,)), label_smoothing=0.3), inputs)
    assert_int8("cross_entropy", kind not in UNSUITED)


@pytest.mark.parametrize("taken", [0, 1, slice(None)], ids=["log p", "entropy", "all three"])
def test_log_probs(device, taken):
    inputs, probabilities = problem("long-tailed", device, 130)
    target = probabilities.multinomial(1)[:, 0]
    check_against_formula(
        lambda x, w, b: aelfast.linear_log_probs(x, w, target, b, temperature=0.8)[taken],
        lambda *x: log_probs_formula(*x, target=target, temperature=0.8)[taken],
        inputs,
    )
    assert_int8("log_probs_backward", taken != 1)


def test_rare_words_get_gradients_without_a_bias(device):
    """An adaptive optimiser magnifies them, though they are too small for the accuracy rule to see."""
    inputs, probabilities = problem("long-tailed", device, 256)
    ours, formula = losses(probabilities[:, :1000].multinomial(1)[:, 0])
    found = with_gradients(ours, inputs)[2][1000:].double()
    exact = with_gradients(formula, inputs, torch.float64)[2][1000:]
    assert ((found - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.08
    assert error(found.sum(0), exact.sum(0)) < 0.005
    assert int8_share("cross_entropy") > 0.5


def test_a_nan_stays_in_its_row(device):
    inputs, probabilities = problem("long-tailed", device, 256)
    ours = losses(probabilities.multinomial(1)[:, 0])[0]
    with_gradients(ours, inputs)
    assert_int8("cross_entropy")
    inputs[0][3, 0] = torch.nan
    found = with_gradients(ours, inputs)[1]
    assert found.isnan().any(1).nonzero().tolist() == [[3]]


def test_one_setting_turns_it_off(device, monkeypatch):
    inputs, probabilities = problem("long-tailed", device, 330)
    monkeypatch.setenv("AELFAST_INT8", "0")
    check_against_formula(*losses(probabilities.multinomial(1)[:, 0]), inputs)
    assert kernels.native.INT8["cross_entropy"] == 0
