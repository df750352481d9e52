"""One step of any stage: batches, gradients over parts and processes, and the optimisers."""

import math
import zlib
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aelfast.models import Generator
from aelfast.training.cluster import Backward, Cluster
from aelfast.training.optimizer import Optimizer
from aelfast.training.stages.base import Phase, Stage, Totals


class Result(NamedTuple):
    """A step's logged values, each the mean over the phases that have it."""

    values: dict[str, float]
    tokens: int
    finite: bool


class Stepper:
    """Freezes all that `stage` does not train, and takes its steps."""

    def __init__(self, stage: Stage, cluster: Cluster) -> None:
        self.stage, self.cluster = stage, cluster
        groups = stage.groups()
        stage.networks.zero_grad()
        stage.networks.requires_grad_(False)
        tables = [module.embedding for module in stage.networks.children() if isinstance(module, Generator)]
        # DDP needs dense gradients, and a GPU makes them at little cost.
        tables = tables if cluster.size == 1 and cluster.device.type == "cpu" else []
        self.optimizers: dict[str, Optimizer] = {}
        for name, (parameters, rate) in groups.items():
            for parameter in parameters:
                parameter.requires_grad_(True)
            own = [table for table in tables if table.weight in set(parameters)]
            self.optimizers[name] = Optimizer(parameters, rate, stage.settings, own)
        stage.begin()
        self.backward = Backward(cluster, stage.networks)
        self.seed = (stage.config.seed + zlib.crc32(stage.name.encode())) % 2**63

    def step(self, step: int, rate_share: float) -> Result:
        phases, values, tokens, finite = self.stage.phases(step), defaultdict(list), 0, True
        self.cluster.seed(self.seed, step, self.cluster.rank)
        for number, phase in enumerate(phases, step * len(phases)):
            rows = phase.pairs.indices(number, self.stage.settings.batch_size, self.seed)
            losses, totals = self.add_gradients(phase, rows)
            tokens += totals.query_tokens + totals.reply_tokens
            finite = finite and math.isfinite(losses["loss"])
            if phase.update:
                finite = self._update(rate_share, finite)
            for name, value in losses.items():
                values[name].append(value)
        self.stage.end_step()
        return Result({name: sum(found) / len(found) for name, found in values.items()}, tokens, finite)

    def add_gradients(self, phase: Phase, rows: np.ndarray) -> tuple[dict[str, float], Totals]:
        """Add the gradient of the batch `rows`, which is the same in every process, and give its losses."""
        cluster = self.cluster
        cuts = np.array_split(rows, min(len(rows), cluster.size * cluster.parts))
        parts = [phase.pairs.batch(cut) for cut in cuts]
        totals, mine = Totals.of(parts), parts[cluster.rank :: cluster.size]
        # A process with no share of a tiny batch must still take part in the sums.
        weight, mine = (1.0, mine) if mine else (0.0, parts[:1])
        totals = totals._replace(spare=not weight)
        sums: dict[str, Tensor] = {}
        for index, part in enumerate(mine, 1):
            compute = partial(phase.loss, part.to(cluster.device), totals)
            for name, value in self.backward(
                compute, weight, last=phase.update and index == len(mine)
            ).items():
                sums[name] = sums[name] + value if name in sums else value
        return dict(zip(sums, cluster.sum(torch.stack(list(sums.values()))), strict=True)), totals

    def _update(self, rate_share: float, finite: bool) -> bool:
        """Step every optimiser that has gradients, or none of them if any is not finite."""
        norms = {optimizer: optimizer.gradient_norm() for optimizer in self.optimizers.values()}
        finite = finite and all(map(math.isfinite, norms.values()))
        for optimizer, norm in norms.items():
            if finite and norm:
                optimizer.step(norm, rate_share)
            optimizer.zero_grad()
        return finite
