"""Each op and module on a small problem, with all its gradients, against the plain formula in float64."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import aelfast
from aelfast import kernels
from aelfast.kernels import chunked, reference, rules

ROWS, WORDS, HIDDEN, WIDTH, STEPS = 53, rules.FEWEST_WORDS + 3, 200, 300, 3
# Relative errors. A few roundings stay several times below these, and a wrong kernel is far above.
ALLOWED = {torch.float32: 1e-4, torch.bfloat16: 4e-2}
PLAIN = "plain PyTorch"


class Problem(nn.Module):
    """Every input is a parameter, so that one call moves, casts or differentiates them all."""

    def __init__(self, rows: int, words: int, hidden: int, width: int, steps: int, zipf: float) -> None:
        """A word's prior is its rank to the power of -`zipf`."""
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(rows, hidden))
        self.sequences = nn.Parameter(torch.randn(rows, steps, width))
        self.weight = nn.Parameter(torch.randn(words, hidden) * 2 / hidden**0.5)
        self.bias = nn.Parameter(-zipf * torch.arange(1.0, words + 1).log())
        self.embedding, self.gru = nn.Embedding(words, width), aelfast.nn.GRU(width, hidden, batch_first=True)
        self.gru.defers_to_cudnn = False
        self.attention = aelfast.nn.AttentionGRU(width, hidden, width, hidden)
        self.decoder = aelfast.nn.AELDecoder(
            nn.GRUCell(width, hidden), nn.Linear(hidden, words), self.embedding
        )
        self.decoder.projection.weight, self.decoder.projection.bias = self.weight, self.bias

    def log_probs(self) -> Tensor:
        """(N, V) in float64."""
        return reference.logits(self.hidden.double(), self.weight, self.bias).log_softmax(1)

    def numbers(self) -> Tensor:
        return torch.arange(len(self.hidden), device=self.hidden.device)


def seeded(rows: int, words: int, hidden: int, width: int, steps: int, zipf: float) -> Problem:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return Problem(rows, words, hidden, width, steps, zipf)


def _embedding(p: Problem, plain: bool) -> Tensor:
    op = reference.approximate_embedding if plain else aelfast.approximate_embedding
    return op(p.hidden, p.weight, p.embedding.weight, p.bias)


def _loss(p: Problem, plain: bool) -> Tensor:
    if plain:
        return F.nll_loss(p.log_probs(), p.numbers())
    return aelfast.linear_cross_entropy(p.hidden, p.weight, p.numbers(), linear_bias=p.bias)


def _log_probs(p: Problem, plain: bool) -> Tensor:
    if plain:
        return torch.cat(reference.log_probs(p.hidden, p.weight, p.bias, p.numbers()))
    return torch.cat(aelfast.linear_log_probs(p.hidden, p.weight, p.numbers(), p.bias))


def _topk(p: Problem, plain: bool) -> Tensor:
    """Words that nearly tie may change places, so the ids are judged by their exact log-probabilities."""
    exact = p.log_probs()
    log_probs, ids = exact.topk(5) if plain else aelfast.linear_topk(p.hidden, p.weight, 5, p.bias)
    return torch.cat([log_probs.double(), exact.gather(1, ids)]).detach()


def _sample(p: Problem, plain: bool) -> Tensor:
    """The random numbers fall in the middle of the likeliest words' shares, so rounding cannot move them."""
    exact = p.log_probs()
    best, word = exact.max(1, keepdim=True)
    if plain:
        return best[:, 0]
    uniform = (exact.exp().cumsum(1).gather(1, word) - best.exp() / 2).detach()
    return aelfast.linear_sample(p.hidden, p.weight, p.bias, uniform=uniform[:, 0])[0]


# These three modules are plain PyTorch loops in float64.
def _gru(p: Problem, plain: bool) -> Tensor:
    return p.gru(p.sequences, p.hidden[None])[0]


def _attention(p: Problem, plain: bool) -> Tensor:
    memory = p.attention.prepare(p.sequences, 1 + p.numbers() % STEPS)
    return torch.cat(p.attention(p.sequences, p.hidden, memory), 2)


def _decoder(p: Problem, plain: bool) -> Tensor:
    return p.decoder(p.sequences[:, 0], p.hidden, STEPS)


def _packed(p: Problem, plain: bool) -> Tensor:
    frozen = copy.deepcopy(p.decoder).requires_grad_(False)
    return (frozen if plain else frozen.packed())(p.sequences[:, 0], p.hidden, STEPS)


def _sweeps(hidden: Tensor) -> str:
    if kernels.sweeps(hidden) is chunked:
        return PLAIN
    return "C++" if hidden.is_cpu else "Triton"


def _scan(hidden: Tensor, attention: int = 0) -> str:
    if not kernels.takes_scan(hidden.device, hidden.dtype, HIDDEN, attention):
        return PLAIN
    return "C++" if hidden.is_cpu else "CUDA"


def _rollout(hidden: Tensor) -> str:
    if kernels.takes_rollout(hidden.device, hidden.dtype, HIDDEN, WIDTH):
        return "C++" if hidden.is_cpu else "CUDA and Triton"
    return PLAIN if _sweeps(hidden) == PLAIN else f"{_sweeps(hidden)} in a loop"


Case = Callable[[Problem, bool], Tensor]
CASES: dict[str, tuple[Case, Callable[[Tensor], str]]] = {
    "approximate_embedding, nn.ApproximateEmbedding": (_embedding, _sweeps),
    "linear_cross_entropy, nn.LinearCrossEntropyLoss": (_loss, _sweeps),
    "linear_log_probs": (_log_probs, _sweeps),
    "linear_topk": (_topk, _sweeps),
    "linear_sample": (_sample, _sweeps),
    "nn.GRU": (_gru, _scan),
    "nn.AttentionGRU": (_attention, lambda hidden: _scan(hidden, HIDDEN)),
    "nn.AELDecoder": (_decoder, _rollout),
    "nn.PackedDecoder": (_packed, _rollout),
}


class Check(NamedTuple):
    name: str
    dtype: torch.dtype
    back_end: str
    error: float  # The largest relative error of the result and its gradients; NaN if the op raised.
    raised: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= ALLOWED[self.dtype]


def devices() -> list[torch.device]:
    return [torch.device(name) for name in (("cpu", "cuda") if torch.cuda.is_available() else ("cpu",))]


def check(device: torch.device) -> Iterator[Check]:
    """Every case, in float32 and in the precision that training takes on `device`."""
    for dtype in dict.fromkeys([torch.float32, kernels.precision(device)]):
        problem = seeded(ROWS, WORDS, HIDDEN, WIDTH, STEPS, zipf=1.4).to(device, dtype)
        exact = copy.deepcopy(problem).to("cpu", torch.float64)
        for name, (case, back_end) in CASES.items():
            truth, taken = results(case(exact, True), exact), "unknown"
            try:
                taken = back_end(problem.hidden)
                # cuDNN would round float32 to 10 bits.
                with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                    found = results(case(problem, False), problem)
            except Exception as error:  # Whatever a driver or a compiler throws is a finding.
                yield Check(name, dtype, taken, torch.nan, f"{type(error).__name__}: {error}")
                continue
            yield Check(name, dtype, taken, largest_error(found, truth))


def upstream(result: Tensor) -> Tensor:
    return torch.arange(result.numel()).cos().view(result.shape).to(result)


def results(result: Tensor, problem: Problem) -> list[Tensor]:
    """The result and the parameters' gradients, in float64 on the CPU."""
    found = [result]
    if result.requires_grad:
        learned = [parameter for parameter in problem.parameters() if parameter.requires_grad]
        found += torch.autograd.grad(result, learned, upstream(result), materialize_grads=True)
    return [each.detach().to("cpu", torch.float64) for each in found]


def largest_error(found: list[Tensor], truth: list[Tensor]) -> float:
    errors = [(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in zip(found, truth, strict=True)]
    return float(torch.stack(errors).max())
