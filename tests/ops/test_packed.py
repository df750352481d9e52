"""Rollouts on packed tables keep the accuracy rule whether the tables suit the shortcut or not."""

import copy

import pytest
import torch
from torch import nn

import aelfast
from aelfast.kernels import packing
from tests.accuracy import assert_accurate, with_gradients
from tests.ops.test_recurrence_accuracy import plain_rollout

WORDS, HIDDEN, WIDTH = 6001, 40, 36
KINDS = [
    "long-tailed",
    "steep",
    "flat",
    "sharp",
    "shuffled",
    "spike",
    "tied",
    "clustered",
    "loud tail",
    "banned",
    "no bias",
]


def make_decoder(kind, device="cpu", dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    weight, embedding = torch.randn(WORDS, HIDDEN) * 3 / HIDDEN**0.5, torch.randn(WORDS, WIDTH)
    bias, tail = -1.4 * torch.arange(1.0, WORDS + 1).log(), slice(300, None)
    match kind:
        case "steep":
            bias *= 2
        case "flat":
            weight, bias = weight / 50, bias / 100
        case "sharp":
            weight *= 8
        case "shuffled":  # The frequencies hide in the weight, where sorting cannot find them.
            weight[:, 0], bias = bias[torch.randperm(WORDS)] * 2, bias * 0
        case "spike":
            weight[[2000, 4000, 6000]] *= 25
        case "tied":
            embedding = weight[:, :WIDTH] * 2
        case "clustered":  # The light words' errors all point one way.
            cluster = torch.randint(4, (WORDS - 300,))
            weight[tail], embedding[tail] = weight[cluster], 3 * embedding[cluster]
        case "loud tail":
            embedding[tail] *= 100
        case "banned":
            bias[torch.rand(WORDS) < 0.5] = -torch.inf
    order = torch.randperm(WORDS)
    projection = nn.Linear(HIDDEN, WORDS, bias=kind != "no bias").requires_grad_(False)
    projection.load_state_dict({"weight": weight[order], "bias": bias[order]}, strict=False)
    parts = nn.GRUCell(WIDTH, HIDDEN), projection, nn.Embedding.from_pretrained(embedding[order])
    return aelfast.nn.AELDecoder(*parts, noise_std=0.25, **options).to(device, dtype)


def inputs(batch, device="cpu", dtype=torch.bfloat16):
    return [torch.randn(batch, size).to(device, dtype) for size in (WIDTH, HIDDEN)]


def check(decoder, tensors, steps, lengths=None):
    packed, like = decoder.packed(), tensors[0]

    def ours(*tensors):
        torch.manual_seed(1)
        return packed.rollout(*tensors, steps, lengths)

    found = ours(*tensors)
    torch.manual_seed(1)
    noise = torch.randn(steps, len(like), HIDDEN, dtype=like.dtype, device=like.device) * 0.25
    wide = copy.deepcopy(decoder).double()
    assert_accurate(
        with_gradients(lambda *x: ours(*x).embeddings, tensors),
        with_gradients(lambda *x: plain_rollout(decoder, *x, noise, found), tensors),
        with_gradients(lambda *x: plain_rollout(wide, *x, noise, found), tensors, torch.float64),
    )
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_any_tables(device, kind):
    for batch, steps in ((70, 1), (9, 3)):
        check(make_decoder(kind, device), inputs(batch, device), steps)


@pytest.mark.parametrize("hard", [False, True])
def test_settings_carry_over(device, hard):
    commonest = int(make_decoder("long-tailed").projection.bias.argmax())
    decoder = make_decoder("long-tailed", device, temperature=0.8, straight_through=hard, end_id=commonest)
    found = check(decoder, inputs(20, device), 4, torch.arange(20) % 5)
    assert (found.lengths.cpu() < torch.arange(20) % 5).any()
    for words, length in zip(found.words.tolist(), found.lengths.tolist(), strict=True):
        assert commonest not in words[: max(length - 1, 0)]
        assert not any(words[length:])


def test_the_shortcut_is_taken_and_its_check_matters(monkeypatch):
    """With a sketch that sees no error, the same test fails."""
    digest = packing.digest
    monkeypatch.setattr(
        packing,
        "digest",
        lambda *x: (found := digest(*x))._replace(sketch=found.sketch * 0, probes=found.probes * 0),
    )
    with pytest.raises(AssertionError, match="error"):
        check(make_decoder("clustered"), inputs(20), 4)


def test_float32_stays_exact(device):
    check(make_decoder("long-tailed", device, torch.float32), inputs(5, device, torch.float32), 3)


def test_a_nan_stays_in_its_row(device):
    packed, (fed, state) = make_decoder("long-tailed", device).packed(), inputs(5, device)
    state[2, 0] = torch.nan
    for result in with_gradients(lambda *x: packed(*x, 3), [fed, state]):
        assert result.isnan().flatten(1).any(1).tolist() == [False, False, True, False, False]


def test_a_pack_is_a_snapshot_that_shares_the_cell():
    decoder, tensors = make_decoder("long-tailed", dtype=torch.float32).eval(), inputs(5, dtype=torch.float32)
    with torch.autocast("cpu"):
        packed = decoder.packed()
        before = packed(*tensors, 2)
        for table in (*decoder.projection.parameters(), decoder.embedding.weight):
            table.data.neg_()
        assert torch.equal(packed(*tensors, 2), before)
        assert torch.equal(copy.deepcopy(packed)(*tensors, 2), before)
    before.sum().backward()
    assert decoder.cell.weight_hh.grad.any()
    assert list(packed.state_dict()) == [f"cell.{name}" for name in decoder.cell.state_dict()]
    torch.testing.assert_close(packed.float()(*tensors, 2), before.float(), rtol=0.05, atol=0.05)


def test_the_end_word_can_be_changed_after_packing():
    packed, tensors = make_decoder("long-tailed").eval().packed(), inputs(5)
    packed.end_id = int(packed.rollout(*tensors, 3).words[0, 0])
    assert packed.rollout(*tensors, 3).lengths[0] == 1


def test_compiles():
    packed, tensors = make_decoder("long-tailed", end_id=7).eval().packed(), inputs(5)
    compiled = torch.compile(packed, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(with_gradients(lambda *x, m=m: m(*x, 3), tensors) for m in (compiled, packed))
    )


def test_tables_that_need_gradients_are_refused():
    decoder = make_decoder("flat")
    decoder.projection.bias.requires_grad_()
    with pytest.raises(ValueError, match="requires_grad_"):
        decoder.packed()
