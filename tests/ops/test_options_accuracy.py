"""Soft-capping, temperature, Gumbel noise and `linear_log_probs` against float64, on every back end."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torch import nn

import aelfast
from aelfast.kernels import reference
from aelfast.kernels.interface import Cell
from aelfast.ops._options import gumbel_seeds
from tests.accuracy import check_against_formula, problem
from tests.ops.strategies import LAYOUTS, PROBLEMS, spread

SHAPING = spread(
    temperature=[1.0, 0.4, 2.0], softcap=[None, 3.0, 30.0], biased=[False, True], choice=range(6)
)


def logits(hidden, weight, bias=None, *, temperature=1.0, softcap=None, noise=None):
    scores = F.linear(hidden, weight, bias)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return (scores if noise is None else scores + noise.to(scores.dtype)) / temperature


def shaping_of(drawn):
    return {name: drawn[name] for name in ("temperature", "softcap")}


def noise_of(seed, shape, words, device):
    """The Gumbel noise that an op draws for rows of `shape`, after torch.manual_seed(seed)."""
    torch.manual_seed(seed)
    return reference.gumbel(gumbel_seeds(shape, torch.device(device)), words, torch.float64)


def log_probs_formula(*inputs, target, **shaping):
    scores = logits(*inputs, **shaping)
    every = scores.log_softmax(1)
    return every[range(len(target)), target], -(every.exp() * every).sum(1), scores.logsumexp(1)


# The error of a handful of 16-bit numbers says only which way one of them was rounded.
@given(PROBLEMS.filter(lambda sizes: sizes["rows"] * sizes["width"] >= 16), LAYOUTS, SHAPING)
def test_embedding(device, sizes, layout, drawn):
    shaping, gumbel = shaping_of(drawn), drawn["choice"] > 1
    noise = noise_of(1, (sizes["rows"],), sizes["words"], device) if gumbel else None

    def ours(*inputs):
        torch.manual_seed(1)
        return aelfast.approximate_embedding(*map(layout, inputs), gumbel=gumbel, **shaping)

    def formula(hidden, weight, embedding, bias=None):
        return logits(hidden, weight, bias, noise=noise, **shaping).softmax(1) @ embedding

    check_against_formula(ours, formula, problem(**sizes, device=device)[: 3 + drawn["biased"]])


def test_straight_through_gives_the_drawn_word_and_the_soft_gradients(device):
    inputs, noise = problem(70, device=device), noise_of(1, (70,), 1003, device)

    def ours(*inputs):
        generator = torch.Generator(device).manual_seed(1)
        return aelfast.approximate_embedding(*inputs, gumbel=True, straight_through=True, generator=generator)

    def formula(hidden, weight, embedding, bias):
        scores = logits(hidden, weight, bias, noise=noise)
        soft = scores.softmax(1) @ embedding
        return embedding[scores.argmax(1)].detach() + (soft - soft.detach())

    assert torch.equal(ours(*inputs), formula(*inputs))
    check_against_formula(ours, formula, inputs)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("hard", [False, True])
def test_modules(device, hard, hooked):
    """Rows end at different steps, and the last gets the tables' gradients from its own noise."""
    state, weight, embedding, bias = problem(19, 331, 24, 20, device=device)
    projection, table, cell = nn.Linear(24, 331), nn.Embedding(331, 20), nn.GRUCell(20, 24)
    if hooked:
        projection.register_forward_hook(lambda *_: None)
    shaping, lengths = {"temperature": 0.7, "softcap": 5.0}, torch.arange(19, device=device) % 4
    settings = {"gumbel": True, "straight_through": hard, **shaping}
    layer = aelfast.nn.ApproximateEmbedding(projection, table, **settings)
    decoder = aelfast.nn.AELDecoder(cell, projection, table, **settings).to(device)
    noise = noise_of(1, (3, 19), 331, device)

    def ours(state, *values):
        names = "projection.weight", "embedding.weight", "projection.bias"
        tables = dict(zip(names, values, strict=True))
        torch.manual_seed(1)
        rolled = torch.func.functional_call(decoder, tables, (state[:, :20], state, 3, lengths))
        torch.manual_seed(1)
        return rolled, torch.func.functional_call(layer, tables, state.expand(3, -1, -1))

    def formula(state, weight, embedding, bias):
        def embed(hidden, step):
            scores = logits(hidden, weight, bias, noise=noise[step], **shaping)
            soft, top = scores.softmax(1) @ embedding, scores.argmax(1)
            return reference.straight_through(soft, embedding, top) if hard else soft, top

        advance = partial(reference.gru_cell, Cell(*(each.to(state.dtype) for each in cell.parameters())))
        rolled = reference.rollout(
            state[:, :20], state, advance, embed, state.new_zeros(3, 1, 1), lengths, -1
        )
        return rolled[0].transpose(0, 1), torch.stack([embed(state, step)[0] for step in range(3)])

    check_against_formula(ours, formula, [state, weight, embedding, bias])


@given(PROBLEMS, LAYOUTS, SHAPING)
def test_loss(device, sizes, layout, drawn):
    hidden, weight, _, bias = problem(**sizes, device=device)
    target = torch.randint(
        len(weight), (len(hidden),), generator=torch.Generator().manual_seed(drawn["seed"])
    )
    target[3::4] = -100
    reduction, smoothing = ("mean", "sum", "none")[drawn["choice"] % 3], 0.1 * (drawn["choice"] > 3)
    options = {"target": target.to(device), "reduction": reduction, "label_smoothing": smoothing}

    def ours(hidden, weight, bias=None):
        return aelfast.linear_cross_entropy(
            layout(hidden), layout(weight), linear_bias=bias, **options, **shaping_of(drawn)
        )

    check_against_formula(
        ours,
        lambda *x: F.cross_entropy(logits(*x, **shaping_of(drawn)), **options),
        [hidden, weight, bias][: 2 + drawn["biased"]],
    )


@given(PROBLEMS, LAYOUTS, SHAPING)
def test_log_probs(device, sizes, layout, drawn):
    """All three results together, or one alone, so that no gradient hides behind a larger one."""
    hidden, weight, _, bias = problem(**sizes, device=device)
    target = torch.randint(
        len(weight), (len(hidden),), generator=torch.Generator().manual_seed(drawn["seed"])
    )
    target = target.to(device)
    target[::3] = F.linear(hidden, weight, bias).argmax(1)[::3]
    taken = drawn["choice"] if drawn["choice"] < 3 else slice(None)

    def ours(hidden, weight, bias=None):
        found = aelfast.linear_log_probs(layout(hidden), layout(weight), target, bias, **shaping_of(drawn))
        assert {part.dtype for part in found} == {torch.float32}
        return found[taken]

    check_against_formula(
        ours,
        lambda *x: log_probs_formula(*x, target=target, **shaping_of(drawn))[taken],
        [hidden, weight, bias][: 2 + drawn["biased"]],
    )


@pytest.mark.parametrize("taken", range(3))
def test_log_probs_of_a_nearly_certain_model_with_large_logits(device, taken):
    hidden, weight, _, bias = problem(rows=40, device=device)
    target = torch.arange(40, device=device)
    inputs = 6 * weight[target] + 0.1 * hidden, weight, bias - 80
    assert log_probs_formula(*inputs, target=target)[1].mean() < 1e-2
    check_against_formula(
        lambda h, w, b: aelfast.linear_log_probs(h, w, target, b)[taken],
        lambda *x: log_probs_formula(*x, target=target)[taken],
        inputs,
    )


def test_impossible_words_add_nothing_to_the_entropy(device):
    hidden, weight, _, bias = problem(device=device)
    target, ruled_out = torch.arange(5, device=device), torch.full((400,), -torch.inf, device=device)
    check_against_formula(
        lambda h, w, b: aelfast.linear_log_probs(
            h, torch.cat([w[:400], w]), target + 400, torch.cat([ruled_out, b])
        ),
        partial(log_probs_formula, target=target),
        [hidden, weight, bias],
    )


def test_log_probs_keeps_leading_dimensions_and_a_nan_in_its_row(device):
    hidden, weight, _, bias = problem(6, device=device)
    hidden[4, 0], target = torch.nan, torch.arange(6, device=device)
    for part in aelfast.linear_log_probs(hidden.view(2, 3, -1), weight, target.view(2, 3).int(), bias):
        assert part.isnan().tolist() == [[False] * 3, [False, True, False]]
    sum(aelfast.linear_log_probs(hidden[:0], weight.requires_grad_(), target[:0])).sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda h, w, t: aelfast.approximate_embedding(h, w, w, softcap=0), "softcap must be"),
        (lambda h, w, t: aelfast.linear_cross_entropy(h, w, t, softcap=torch.inf), "softcap must be"),
        (lambda h, w, t: aelfast.linear_log_probs(h, w, t, temperature=0), "temperature must be"),
        (lambda h, w, t: aelfast.linear_log_probs(h, w, t[:2]), "target has shape"),
        (lambda h, w, t: aelfast.linear_log_probs(h, w, t.float()), "integer word ids"),
        (lambda h, w, t: aelfast.linear_log_probs(h, w, t - 100), "target -100 is out of bounds"),
        (lambda h, w, t: aelfast.linear_topk(h, w, 2, banned=t), "banned has shape"),
        (lambda h, w, t: aelfast.linear_topk(h, w, 2, banned=[1, 2]), "banned must be a tensor"),
        (lambda h, w, t: aelfast.linear_topk(h, w, 2, banned=h), "integer word ids"),
        (lambda h, w, t: aelfast.linear_sample(h, w, banned=t[:, None] - 2), "banned id -2 is out of bounds"),
        (lambda h, w, t: aelfast.linear_sample(h, w, banned=t[:, None] + 999), "banned id 1003 is out of"),
        (lambda h, w, t: aelfast.linear_sample(h, w, top_k=-1), "top_k must be"),
        (lambda h, w, t: aelfast.linear_sample(h, w, top_k=0.9), "top_k must be"),
        (lambda h, w, t: aelfast.linear_sample(h, w, top_p=0), "top_p must be"),
        (lambda h, w, t: aelfast.linear_sample(h, w, top_p=90), "top_p must be"),
    ],
)
def test_bad_options_are_named(call, complaint):
    with pytest.raises((ValueError, IndexError), match=complaint):
        call(*problem()[:2], torch.arange(5))
