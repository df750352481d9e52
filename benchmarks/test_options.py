"""The ops' options: Gumbel noise, entropy, a soft cap, nucleus sampling, bans and a large k."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import aelfast
from benchmarks import gpu_rivals, stock
from benchmarks.harness import Contest
from benchmarks.inputs import Shape, cases, forward_and_backward, tables, word_ids
from benchmarks.test_sweeps import CHINESE, _choosing

TEMPERATURE, SOFTCAP, TOP_P = 0.7, 30.0, 0.9


def _eager_and_compiled(**forms: Callable[..., Tensor]) -> stock.Rivals:
    return {
        f"{name}, {mode}": function
        for name, form in forms.items()
        for mode, function in (("eager", form), ("compiled", torch.compile(form)))
    }


def _training(
    contest: Contest,
    ours: Callable[..., Tensor],
    rivals: stock.Rivals,
    inputs: list[Tensor],
    learned: int,
    **record: float,
) -> None:
    """Forward and backward, with gradients for the first `learned` inputs. The first rival is plain."""

    def work(function: Callable[..., Tensor], inputs: list[Tensor]) -> Callable[[], object]:
        return forward_and_backward(function, inputs, inputs[:learned])

    def on_gpu() -> dict[str, Callable[[], object]]:
        padded = [gpu_rivals.pad(each.detach()) if each.dim() == 2 else each for each in inputs]
        return {f"padded, {name}": work(rival, padded) for name, rival in rivals.items()}

    widened = [each.detach().float() if each.is_floating_point() else each for each in inputs]
    contest(
        work(ours, inputs),
        {name: work(rival, inputs) for name, rival in rivals.items()},
        plain=work(next(iter(rivals.values())), widened),
        on_gpu=on_gpu,
        **record,
    )


def _gumbel_softmax(hidden: Tensor, weight: Tensor, embedding: Tensor, bias: Tensor) -> Tensor:
    return F.gumbel_softmax(F.linear(hidden, weight, bias), TEMPERATURE) @ embedding


def _gumbel_from_uniform(hidden: Tensor, weight: Tensor, embedding: Tensor, bias: Tensor) -> Tensor:
    """torch.rand is quicker than `exponential_`. In 16 bits it would have too few values."""
    scores = F.linear(hidden, weight, bias)
    noise = torch.rand_like(scores, dtype=torch.float32).log_().neg_().log_()
    return ((scores - noise.to(scores.dtype)) / TEMPERATURE).softmax(1) @ embedding


@cases((Shape(64), 3), (Shape(64, **CHINESE), 3), (Shape(23, 50_021, 131, 77), 1.2), (Shape(1), 0.95))
def test_gumbel_embedding(contest: Contest, shape: Shape, target: float) -> None:
    inputs = tables(shape, contest.device, contest.dtype)
    _training(
        contest,
        partial(aelfast.approximate_embedding, temperature=TEMPERATURE, gumbel=True),
        _eager_and_compiled(gumbel_softmax=_gumbel_softmax, rand=_gumbel_from_uniform),
        inputs,
        1,
        target=target,
        gpu_target=target,
        flops=4 * shape.rows * shape.words * (shape.hidden + shape.width),
        traffic=2 * (inputs[1].nbytes + inputs[2].nbytes),
    )


def _our_log_probs(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    return torch.stack(aelfast.linear_log_probs(hidden, weight, target, bias)[:2])


def _by_log_softmax(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    every = F.linear(hidden, weight, bias).log_softmax(1)
    return torch.stack([every.gather(1, target[:, None])[:, 0], -(every.exp() * every).sum(1)])


def _by_logsumexp(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    scores = F.linear(hidden, weight, bias)
    lse, mean = scores.logsumexp(1), (scores.softmax(1) * scores).sum(1)
    return torch.stack([scores.gather(1, target[:, None])[:, 0] - lse, lse - mean])


def _log_probs_in_chunks(size: int, hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    peaks, sums, moments = [], [], []
    for scores in stock._logits(size, hidden, weight, bias):
        peaks.append(scores.detach().amax(1))
        masses = scores.sub_(peaks[-1][:, None]).exp()
        sums.append(masses.sum(1))
        moments.append((masses * scores).sum(1))
    peak, mass, moment = (torch.stack(parts).float() for parts in (peaks, sums, moments))
    lse = (peak + mass.log()).logsumexp(0)
    mean = ((peak - lse).exp() * (moment + mass * peak)).sum(0)
    return torch.stack([(hidden * weight[target]).sum(1) + bias[target] - lse, lse - mean])


def _with_targets(
    contest: Contest, shape: Shape, ours: Callable[..., Tensor], rivals: stock.Rivals, **targets: float
) -> None:
    hidden, weight, _, bias = tables(shape, contest.device, contest.dtype)
    inputs = [hidden, weight, bias, word_ids(shape.words, shape.rows).to(contest.device)]
    flops = 6 * shape.rows * shape.words * shape.hidden
    _training(contest, ours, rivals, inputs, 3, flops=flops, traffic=3 * weight.nbytes, **targets)


@cases(
    *((Shape(rows), 2) for rows in (256, 1024)),
    *((Shape(rows, 50_257, 768, 1), 1.3) for rows in (256, 1024)),
    (Shape(16), 0.95),
)
def test_log_probs_with_entropy(contest: Contest, shape: Shape, target: float) -> None:
    rivals = _eager_and_compiled(log_softmax=_by_log_softmax, logsumexp=_by_logsumexp)
    rivals |= stock._chunked(_log_probs_in_chunks, shape.words)
    gpu_target = {2: 1.5, 1.3: 1}.get(target, target)
    _with_targets(contest, shape, _our_log_probs, rivals, target=target, gpu_target=gpu_target)


def _our_capped_loss(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    return aelfast.linear_cross_entropy(hidden, weight, target, linear_bias=bias, softcap=SOFTCAP)


def _capped_loss(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(SOFTCAP * torch.tanh(F.linear(hidden, weight, bias) / SOFTCAP), target)


@cases((Shape(1024, **CHINESE), 0.95))
def test_capped_loss(contest: Contest, shape: Shape, target: float) -> None:
    _with_targets(contest, shape, _our_capped_loss, _eager_and_compiled(loss=_capped_loss), target=target)


def _nucleus(hidden: Tensor, weight: Tensor, bias: Tensor, top_k: int = 0) -> tuple[Tensor, Tensor]:
    scores = F.linear(hidden, weight, bias)
    scores, ids = scores.topk(top_k) if top_k else scores.sort(descending=True)
    mass = scores.softmax(1, dtype=torch.float32)
    log_probs, places = stock._draw(
        scores.masked_fill(mass.cumsum(1) - mass >= TOP_P, -torch.inf).log_softmax(1)
    )
    return log_probs, ids.gather(1, places[:, None])[:, 0]


def _sampling(
    contest: Contest, shape: Shape, target: float, rival: Callable[..., object], **options: object
) -> None:
    rivals = {"eager": rival, "compiled": torch.compile(rival)}
    _choosing(contest, shape, target, partial(aelfast.linear_sample, **options), rivals)


@cases((Shape(64), 1.5), (Shape(1, 50_257, 768, 1), 1.5), (Shape(37, 20_011, 131), 1.5))
def test_nucleus(contest: Contest, shape: Shape, target: float) -> None:
    _sampling(contest, shape, target, _nucleus, top_p=TOP_P)


@cases((Shape(64), 1.5), (Shape(1, 50_257, 768, 1), 0.95))
def test_nucleus_of_the_top_50(contest: Contest, shape: Shape, target: float) -> None:
    _sampling(contest, shape, target, partial(_nucleus, top_k=50), top_k=50, top_p=TOP_P)


@cases((Shape(320), 0.95))
def test_sample_with_bans(contest: Contest, shape: Shape, target: float) -> None:
    banned = word_ids(shape.words, shape.rows, 30).to(contest.device)

    def rival(hidden: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return stock._draw(F.linear(hidden, weight, bias).scatter_(1, banned, -torch.inf).log_softmax(1))

    _sampling(contest, shape, target, rival, banned=banned)


@cases((Shape(64), 0.95), (Shape(1), 0.95), (Shape(37, 20_011, 131), 0.95))
def test_top_5000(contest: Contest, shape: Shape, target: float) -> None:
    rivals = {name: partial(rival, k=5000) for name, rival in stock.topks(shape.words).items()}
    _choosing(contest, shape, target, partial(aelfast.linear_topk, k=5000), rivals)
