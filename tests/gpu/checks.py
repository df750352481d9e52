"""The accuracy rule for each op, shared by the small tests and those at the papers' sizes."""

from functools import partial

import torch
import torch.nn.functional as F

import aelfast
from aelfast import kernels
from aelfast.kernels import reference
from aelfast.kernels.interface import PLAIN, Attention, Cell, Tables
from aelfast.ops._options import gumbel_seeds, options_of
from aelfast.ops.rollout import rollout
from aelfast.ops.scan import scan
from tests.accuracy import assert_accurate, check_against_formula, problem

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def fused(hidden):
    assert kernels.sweeps(hidden).__name__ == "aelfast.kernels.gpu.sweeps"


def normal(*shape, like, scale=1.0):
    return (torch.randn(shape) * scale).to(like)


def check_embedding(inputs, temperature=1.0, softcap=None, gumbel=False):
    fused(hidden := inputs[0])

    def stream():
        return torch.Generator().manual_seed(2)

    def ours(*inputs):
        return aelfast.approximate_embedding(
            *inputs, temperature=temperature, softcap=softcap, gumbel=gumbel, generator=stream()
        )

    def formula(hidden, weight, embedding, bias=None):
        return reference.approximate_embedding(hidden, weight, embedding, bias, options)

    seeds = gumbel_seeds(hidden.shape[:1], hidden.device, stream()) if gumbel else None
    options = options_of(temperature, softcap, seeds)
    check_against_formula(ours, formula, inputs)


def check_loss(inputs, target, temperature=1.0, softcap=None, **options):
    fused(inputs[0])

    def ours(hidden, weight, bias=None):
        return aelfast.linear_cross_entropy(
            hidden, weight, target, linear_bias=bias, temperature=temperature, softcap=softcap, **options
        )

    def formula(hidden, weight, bias=None):
        logits = reference.logits(hidden, weight, bias, options_of(temperature, softcap))
        return F.cross_entropy(logits, target, **options)

    check_against_formula(ours, formula, inputs)


def check_log_probs(inputs, target, taken=slice(None), temperature=1.0, softcap=None):
    """The results that are `taken`: one alone hides no gradient behind a larger one."""
    fused(inputs[0])

    def ours(hidden, weight, bias=None):
        return aelfast.linear_log_probs(
            hidden, weight, target, bias, temperature=temperature, softcap=softcap
        )[taken]

    def formula(hidden, weight, bias=None):
        return reference.log_probs(hidden, weight, bias, target, options_of(temperature, softcap))[taken]

    check_against_formula(ours, formula, inputs)


def log_softmaxes(hidden, weight, bias, **options):
    """Stock's and float64's."""
    shaping = options_of(**{"temperature": 1.0, "softcap": None} | options)
    return [
        reference.logits(rows, weight, bias, shaping).log_softmax(1) for rows in (hidden, hidden.double())
    ]


def check_topk(hidden, weight, bias, k, **options):
    fused(hidden)
    log_probs, ids = aelfast.linear_topk(hidden, weight, k, bias, **options)
    stock, exact = log_softmaxes(hidden, weight, bias, **options)
    best, (stock_probs, stock_ids) = exact.topk(k).values, stock.topk(k)
    assert (ids.sort().values.diff() > 0).all() and (log_probs.diff() <= 0).all()
    assert_accurate(
        [log_probs, exact.gather(1, ids)], [stock_probs, exact.gather(1, stock_ids)], [best, best]
    )


def check_sample(hidden, weight, bias, **options):
    fused(hidden)
    uniform = torch.rand(len(hidden), dtype=torch.float64).to(hidden.device)
    log_probs, ids = aelfast.linear_sample(hidden, weight, bias, uniform=uniform, **options)
    stock, exact = log_softmaxes(hidden, weight, bias, **options)
    chosen = exact.gather(1, ids[:, None])[:, 0]
    ends = exact.exp().cumsum(1).gather(1, ids[:, None])[:, 0]
    assert ((ends - chosen.exp() - 1e-5 <= uniform) & (uniform <= ends + 1e-5)).all()
    theirs = stock.gather(1, ids[:, None])[:, 0]
    assert_accurate(
        [log_probs], [theirs.where(theirs.isfinite(), chosen)], [chosen]
    )  # Its nucleus may differ.


def scan_problem(lengths, hidden, dtype, device, attention_width=0, positions=0):
    """The inputs, and our scan and the plain one as functions of them and of the direction."""
    like, batch = torch.empty(0, dtype=dtype, device=device), len(lengths)
    assert kernels.takes_scan(like.device, dtype, hidden, attention_width)
    sizes = (torch.arange(max(lengths))[:, None] < torch.tensor(lengths)).sum(1)
    rows = 3 * hidden + attention_width
    inputs = [
        normal(sum(lengths), 3 * hidden, like=like),
        normal(batch, hidden, like=like, scale=0.5),
        normal(rows, hidden, like=like, scale=hidden**-0.5),
        normal(rows, like=like, scale=0.3),
    ]
    if attention_width:
        inputs += [
            normal(batch, positions, attention_width, like=like),
            normal(batch, positions, 3 * hidden, like=like),
            normal(attention_width, like=like, scale=2 * attention_width**-0.5),
        ]
    used = torch.randint(positions + 2, (batch,)).to(device)  # Both ends are out of range.
    order = torch.randperm(batch).to(device)

    def ours(projected, state, weight, bias, *memory, reverse=False):
        attention = Attention(*memory, used, order) if memory else None
        return scan(projected, sizes, state, weight, bias, reverse=reverse, attention=attention)[
            : 2 + bool(memory)
        ]

    def formula(projected, state, weight, bias, *memory, reverse=False):
        attention = Attention(*memory, used, order) if memory else None
        return reference.scan(projected, sizes.tolist(), state, weight, bias, reverse, attention)[
            : 2 + bool(memory)
        ]

    return inputs, ours, formula


def check_scan(*args, reverse=False, **kwargs):
    inputs, ours, formula = scan_problem(*args, **kwargs)
    check_against_formula(partial(ours, reverse=reverse), partial(formula, reverse=reverse), inputs)


def rollout_inputs(batch, steps, words, hidden, width, dtype, device, shape="long-tailed"):
    """First input, state, the cell's four parameters, weight, embedding and bias; then the noise."""
    state, weight, embedding, bias = problem(batch, words, hidden, width, shape, dtype, device)
    assert kernels.takes_rollout(state.device, dtype, hidden, width) == (dtype != torch.float32)
    cell = [normal(3 * hidden, columns, like=state, scale=columns**-0.5) for columns in (width, hidden)]
    cell += [normal(3 * hidden, like=state, scale=0.3) for _ in range(2)]
    inputs = [normal(batch, width, like=state), state.tanh(), *cell, weight, embedding, bias]
    return inputs, normal(steps, batch, hidden, like=state, scale=0.3)


def run_rollout(inputs, noise, lengths, hard=False, end_id=-1, options=PLAIN):
    return rollout(
        *inputs[:2], Cell(*inputs[2:6]), Tables(*inputs[6:], options), noise, lengths, hard, end_id
    )


def check_rollout(inputs, noise, lengths, hard=False, end_id=-1, options=PLAIN):
    """Near-ties may fall either way, so the formula follows our words, and judges them by their scores."""
    _, words, ran = run_rollout(inputs, noise, lengths, hard, end_id, options)
    steps = torch.arange(len(noise), device=noise.device)[:, None]
    running = steps < ran
    assert ran.equal(torch.where((words == end_id) & running, steps + 1, lengths).amin(0))
    assert not words[~running].any()

    def formula(first_input, state, *parameters):
        weight, embedding, bias = parameters[4:]

        def embed(hidden, step):
            logits = reference.logits(hidden, weight, bias, options.of_rows(step))
            if hidden.dtype == torch.float64:
                regret = logits.amax(1) - logits.gather(1, words[step, :, None])[:, 0]
                assert (regret[running[step]] <= 8 * torch.finfo(noise.dtype).eps * logits.abs().max()).all()
            soft = logits.softmax(1) @ embedding
            return reference.straight_through(soft, embedding, words[step]) if hard else soft, words[step]

        cell = partial(reference.gru_cell, Cell(*parameters[:4]))
        return reference.rollout(first_input, state, cell, embed, noise.to(state.dtype), ran, -1)[0]

    check_against_formula(
        lambda *leaves: run_rollout(leaves, noise, lengths, hard, end_id, options)[0], formula, inputs
    )
    return ran
