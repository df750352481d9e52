"""The sampled softmax (Bengio and Senécal 2008; Jean et al. 2015), with one sample for the whole batch."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aelfast.nn import layers
from aelfast.ops import _checks
from aelfast.ops.linear_cross_entropy import checked_target, linear_cross_entropy

SAMPLES = 1280


class Candidates(NamedTuple):
    """The words over which a batch's softmax is taken."""

    ids: Tensor  # (S,), ascending
    log_weights: Tensor  # (S,): minus the log of each word's chance of being here

    def to(self, device: torch.device | str) -> "Candidates":
        return Candidates(*(part.to(device) for part in self))


class Sampler:
    """Draws about `samples` distinct words. Word w is drawn with the chance min(1, c * counts[w]^0.75).

    The commonest words, whose chance is 1, are the head. The rest are drawn by systematic sampling.
    """

    def __init__(self, counts: Tensor, samples: int = SAMPLES) -> None:
        counts = torch.as_tensor(counts).detach().to("cpu", torch.float64)
        if counts.dim() != 1 or not (counts.isfinite().all() and (counts >= 0).all() and counts.any()):
            raise _checks.ArgumentError("counts must be a vector of finite counts, none negative, not all 0")
        if samples < 1:
            raise _checks.ArgumentError(f"samples must be at least 1, not {samples}")
        # A word that was never seen still has a share of the softmax.
        chances = _inclusion_probabilities(counts.clamp(min=counts[counts > 0].min()) ** 0.75, samples)
        self.words = len(counts)
        # numpy's small operations take a fraction of torch's time.
        self._log_weights = (-chances.log()).float().numpy()
        self._head, self._tail = np.flatnonzero(chances == 1), np.flatnonzero(chances < 1)
        self._cumulative = chances.numpy()[self._tail].cumsum()[:-1]
        self._steps = np.arange(samples - len(self._head) if len(self._tail) else 0)

    def draw(self, targets: Tensor, generator: torch.Generator | None = None) -> Candidates:
        """A sample on the CPU, which also holds all of `targets`: word ids of any shape."""
        start = torch.rand((), dtype=torch.float64, device="cpu", generator=generator).item()
        drawn = self._tail[self._cumulative.searchsorted(self._steps + start, side="right")]
        certain = _distinct(targets.cpu().numpy().ravel())
        ids = _distinct(np.concatenate([certain, self._head, drawn]))
        log_weights = self._log_weights[ids]
        log_weights[ids.searchsorted(certain)] = 0.0
        return Candidates(torch.from_numpy(ids), torch.from_numpy(log_weights))


def _distinct(ids: np.ndarray) -> np.ndarray:
    """np.unique, which hashes and takes several times as long."""
    ids = np.sort(ids)
    return ids[np.diff(ids, prepend=-1) > 0]


def _inclusion_probabilities(weights: Tensor, total: int) -> Tensor:
    """min(1, c * weights), with the c that makes their sum `total`."""
    if total >= len(weights):
        return torch.ones_like(weights)
    largest = weights.topk(total).values
    # If the k largest are certain, the others share total - k. The first k for which none passes 1 is right.
    factors = torch.arange(total, 0, -1, device="cpu") / (weights.sum() - largest.cumsum(0) + largest)
    return (weights * factors[(factors * largest > 1).sum().clamp(max=total - 1)]).clamp_(max=1.0)


def sampled_cross_entropy(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    candidates: Candidates,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    sparse: bool = True,
) -> Tensor:
    """`linear_cross_entropy` among the `candidates`, which must hold every target."""
    ids, offsets = candidates.to(weight.device)
    places = torch.searchsorted(ids, target.contiguous())
    if bias is not None:
        offsets = offsets + bias.gather(0, ids, sparse_grad=sparse)
    rows = F.embedding(ids, weight, sparse=sparse)
    # The kernels take a float32 bias beside 16-bit rows only under autocast.
    narrow = _checks.autocast(rows[:0]).dtype
    with torch.autocast(rows.device.type, narrow if narrow.itemsize == 2 else None, narrow.itemsize == 2):
        return linear_cross_entropy(
            input,
            rows,
            places.masked_fill_(target == ignore_index, -100),
            linear_bias=offsets.to(torch.promote_types(rows.dtype, torch.float32)),
            reduction=reduction,
        )


class SampledCrossEntropyLoss(nn.Module):
    """The cross-entropy of `projection`: estimated from a sample of words in training, exact in evaluation.

    `counts` (V,) says how often each word is a target. With `sparse`, the projection's gradients hold only
    the sampled rows, for `aelfast.optim.LazyAdam`.
    """

    def __init__(
        self,
        projection: nn.Linear,
        counts: Tensor,
        *,
        samples: int = SAMPLES,
        sparse: bool = True,
        reduction: str = "mean",
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        self.sampler, words = Sampler(counts, samples), layers.projection_shape(projection)[0]
        if self.sampler.words != words:
            raise _checks.ArgumentError(
                f"counts has {self.sampler.words} words, but projection scores {words}"
            )
        self.projection, self.samples, self.sparse = projection, samples, sparse
        self.reduction, self.ignore_index = reduction, ignore_index

    def draw(self, target: Tensor, generator: torch.Generator | None = None) -> Candidates:
        """A sample for these targets. Parts of one batch that share it add up to that batch's gradient."""
        if target.is_floating_point() or target.dtype == torch.bool:
            raise _checks.ArgumentError(f"target must hold integer word ids, not {target.dtype}")
        ids = checked_target(target.flatten().long().cpu(), self.sampler.words, self.ignore_index)
        return self.sampler.draw(ids[ids >= 0], generator)

    def forward(self, input: Tensor, target: Tensor, candidates: Candidates | None = None) -> Tensor:
        """The loss of input (..., H) against word ids (...). Without `candidates`, it draws its own."""
        projection = self.projection
        options: dict[str, Any] = {"reduction": self.reduction, "ignore_index": self.ignore_index}
        if not layers.fusable(projection, nn.Linear):
            raise _checks.ArgumentError(
                "projection has a hook or a forward of its own, which cannot be run on a sample of its rows"
            )
        if not self.training:
            return linear_cross_entropy(
                input, projection.weight, target, linear_bias=projection.bias, **options
            )
        if candidates is None:
            candidates = self.draw(target)
        elif not torch.isin(target[target != self.ignore_index].cpu(), candidates.ids.cpu()).all():
            raise IndexError("a target is not among the candidates; draw them for the whole batch's targets")
        # A weight that is computed from parameters, as by pruning, cannot pass a sparse gradient on to them.
        sparse = self.sparse and projection.weight.is_leaf
        return sampled_cross_entropy(
            input, projection.weight, projection.bias, target.long(), candidates, sparse=sparse, **options
        )

    def extra_repr(self) -> str:
        names = "samples", "sparse", "reduction", "ignore_index"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
