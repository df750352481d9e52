"""What the loop asks of a stage."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from aelfast.models import Networks
from aelfast.nn.sampled_loss import Candidates
from aelfast.runs import Config
from aelfast.runs.config import StageConfig
from aelfast.text.batches import Batch, Tokens
from aelfast.text.corpus import Corpus
from aelfast.text.pairs import PairSet
from aelfast.training.checkpoints import Progress, Scores
from aelfast.training.cluster import Losses
from aelfast.training.validation import Validation


class Totals(NamedTuple):
    """The size of a whole batch. A loss divides by it, so the parts of a batch add up however it was cut."""

    pairs: int
    # In a CUDA graph these are tensors, and they and `parts` are on the device.
    query_tokens: int | Tensor
    reply_tokens: int | Tensor
    # In a process that has no share of the batch, and repeats another's to no effect.
    spare: bool = False
    # The whole batch's parts, on the host, and the number of pairs before this part.
    parts: Sequence[Batch] = ()
    offset: int = 0
    # For a sampled softmax, the words that all the parts share.
    candidates: Candidates | None = None
    # In a CUDA graph, what the phase's `search` has found.
    searched: Tokens | None = None

    @classmethod
    def of(cls, parts: list[Batch]) -> "Totals":
        return cls(
            sum(len(part.query.lengths) for part in parts),
            sum(int(part.query.lengths.sum()) for part in parts),
            sum(int(part.reply.lengths.sum()) for part in parts),
            parts=parts,
        )


Loss = Callable[[Batch, Totals], Losses]


class Phase(NamedTuple):
    """A batch of `pairs` through `loss`. Its entry "loss" is minimised, and all are logged."""

    loss: Loss
    pairs: PairSet
    # If not, the gradient is added to the next phase's. A step's last phase updates.
    update: bool = True
    # For a sampled softmax, draws the candidates of a whole batch from its parts.
    draw: Callable[[list[Batch], torch.Generator], Candidates] | None = None
    # Names the loss within its stage, if a CUDA graph may replay it. Such a loss takes a batch that keeps its
    # padding, never waits for the device, and reads no number on the host that changes.
    graph: Hashable = None
    # Gives the loss replies to its queries. It waits for the device, so it is called ahead of a graph.
    search: Callable[[Tokens], Tokens] | None = None


class Group(NamedTuple):
    """The parameters of one optimiser. It steps after every phase that gave them a gradient."""

    parameters: list[nn.Parameter]
    rate: float


class Stage(ABC):
    name: ClassVar[str]
    # Whether dropout is on, and whether the weights that the stage starts with compete to be kept.
    dropout: ClassVar[bool] = True
    judges_start: ClassVar[bool] = False
    # Whether the softmax is sampled, and so the tables' gradients are sparse.
    sampled = False

    def __init__(self, config: Config, networks: Networks, corpus: Corpus, validation: Validation) -> None:
        self.config, self.networks, self.corpus, self.validation = config, networks, corpus, validation
        self.generator = networks.generator

    @property
    def settings(self) -> StageConfig:
        return getattr(self.config, self.name)

    @property
    def pairs(self) -> PairSet:
        """What an epoch passes over."""
        return self.corpus.train

    def planned_steps(self) -> int:
        settings = self.settings
        steps = math.ceil(settings.epochs * self.pairs.steps_per_epoch(settings.batch_size))
        return min(max(steps, settings.min_steps, 1), settings.max_steps or 10**18)

    def prefers_sampling(self, device: torch.device) -> bool:
        """Whether a stage that begins on `device` is to be `sampled`."""
        return False

    def validates_at(self, step: int, total: int) -> bool:
        """Whether to validate after `step` of `total` steps. The last one always is."""
        return step % (self.settings.validate_every or max(total // 20, 50)) == 0

    @abstractmethod
    def groups(self) -> dict[str, Group]:
        """What the stage trains. All else is frozen."""

    def sparse_tables(self) -> list[Tensor]:
        """The trained parameters whose gradients are sparse, and whose steps are therefore lazy."""
        return []

    def begin(self) -> None:  # noqa: B027
        """Called before the first step or validation, once all that the stage does not train is frozen."""

    @abstractmethod
    def phases(self, step: int) -> list[Phase]:
        """The work of `step`, counted from 0. Every step has as many phases, on the same pairs."""

    def end_step(self) -> None:  # noqa: B027
        """Called in every process after a step's last phase."""

    def memory(self) -> dict[str, Tensor]:
        """What the stage carries from step to step. A checkpoint saves it, and restores it in place."""
        return {}

    @abstractmethod
    def validate(self, step: int) -> Scores:
        """The scores after `step` steps."""

    def improves(self, scores: Scores, progress: Progress) -> bool:
        """Whether weights with `scores` are to be kept in the place of `progress.best`'s."""
        return scores["perplexity"] < progress.best.get("perplexity", math.inf)

    def objection(self, scores: Scores, progress: Progress) -> str:
        """Why weights with `scores` could not be kept, whatever the best so far."""
        return ""

    def collapsed(self, scores: Scores, progress: Progress) -> bool:
        return False

    def conclude(self, progress: Progress) -> str:
        """Say what was kept."""
        return f"kept step {progress.best_step}, with validation {describe(progress.best)}"


def describe(scores: Scores) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
