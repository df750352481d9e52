"""One step of any stage: batches, gradients over parts and processes, and the optimisers."""

import zlib
from collections import defaultdict
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aelfast.models import Generator
from aelfast.optim.gradients import gradient_norm
from aelfast.training.cluster import Backward, Cluster, Losses
from aelfast.training.optimizer import Optimizer
from aelfast.training.stages.base import Phase, Stage, Totals


class Result(NamedTuple):
    """A step's logged values, each the mean over the phases that have it."""

    values: dict[str, float]
    tokens: int
    finite: bool


class Stepper:
    """Freezes all that `stage` does not train, and takes its steps."""

    def __init__(self, stage: Stage, cluster: Cluster, sampled: bool | None = None) -> None:
        """`sampled` says which loss a resumed stage began with."""
        self.stage, self.cluster = stage, cluster
        stage.sampled = stage.prefers_sampling(cluster.device) if sampled is None else sampled
        groups = stage.groups()
        stage.networks.zero_grad()
        stage.networks.requires_grad_(False)
        trained = [
            parameter.requires_grad_(True) for group in groups.values() for parameter in group.parameters
        ]
        models = [module for module in stage.networks.children() if isinstance(module, Generator)]
        models = [model for model in models if model.embedding.weight.requires_grad]
        # Beside the full softmax, DDP needs dense gradients, and a GPU makes them at little cost.
        kept = not stage.sampled and cluster.size == 1 and cluster.device.type == "cpu"
        for model in models:
            model.embedding.sparse = stage.sampled or kept
        embeddings = [model.embedding.weight for model in models if kept]
        self.optimizers = {
            name: Optimizer(parameters, rate, stage.settings, embeddings)
            for name, (parameters, rate) in groups.items()
        }
        stage.begin()
        self.backward = Backward(cluster, trained, stage.sparse_tables())
        self.seed = (stage.config.seed + zlib.crc32(stage.name.encode())) % 2**63
        self._shared = torch.Generator()  # The same numbers in every process.

    def step(self, step: int, rate_share: float) -> Result:
        """It waits for a GPU once, at its end."""
        phases, tokens = self.stage.phases(step), 0
        names: list[str] = []
        numbers: list[Tensor] = []
        self._shared.manual_seed((self.seed + step) % 2**63)
        self.cluster.seed(self.seed, step, self.cluster.rank)
        finite = torch.ones((), dtype=torch.bool, device=self.cluster.device)
        for number, phase in enumerate(phases, step * len(phases)):
            rows = phase.pairs.indices(number, self.stage.settings.batch_size, self.seed)
            losses, totals = self.add_gradients(phase, rows)
            tokens += totals.query_tokens + totals.reply_tokens
            finite = finite & losses["loss"].isfinite()
            if phase.update:
                finite = self._update(rate_share, finite)
            names += losses
            numbers += losses.values()
        self.stage.end_step()
        *found, succeeded = torch.stack([*numbers, finite.float()]).tolist()
        values = defaultdict(list)
        for name, value in zip(names, found, strict=True):
            values[name].append(value)
        return Result({name: sum(own) / len(own) for name, own in values.items()}, tokens, bool(succeeded))

    def add_gradients(self, phase: Phase, rows: np.ndarray) -> tuple[Losses, Totals]:
        """Add the gradient of the batch `rows`, which is the same in every process, and give its losses."""
        cluster = self.cluster
        cuts = np.array_split(rows, min(len(rows), cluster.size * cluster.parts))
        parts = [phase.pairs.batch(cut) for cut in cuts]
        offsets = accumulate(map(len, cuts), initial=0)
        mine = list(zip(parts, offsets, strict=False))[cluster.rank :: cluster.size]
        # A process with no share of a tiny batch must still take part in the sums.
        weight, mine = (1.0, mine) if mine else (0.0, [(parts[0], 0)])
        candidates = phase.draw(parts, self._shared) if phase.draw else None
        totals = Totals.of(parts)._replace(spare=not weight, candidates=candidates)
        sums: Losses = {}
        for index, (part, offset) in enumerate(mine, 1):
            compute = partial(phase.loss, part.to(cluster.device), totals._replace(offset=offset))
            for name, value in self.backward(
                compute, weight, last=phase.update and index == len(mine)
            ).items():
                sums[name] = sums[name] + value if name in sums else value
        return dict(zip(sums, cluster.total(torch.stack(list(sums.values()))), strict=True)), totals

    def catch_up(self) -> None:
        """Bring up to date the rows that lazy steps have passed over."""
        for optimizer in self.optimizers.values():
            optimizer.catch_up()

    def _update(self, rate_share: float, finite: Tensor) -> Tensor:
        """Step every optimiser that has gradients, or none of them if any is not finite."""
        norms = {
            optimizer: gradient_norm(optimizer.parameters)
            for optimizer in self.optimizers.values()
            if any(parameter.grad is not None for parameter in optimizer.parameters)
        }
        for norm in norms.values():
            finite = finite & norm.isfinite()
        for optimizer, norm in norms.items():
            optimizer.step(norm, rate_share, skip=~finite | (norm == 0))
            optimizer.zero_grad()
        return finite
