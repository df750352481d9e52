"""One step of any stage: batches, gradients over parts and processes, and the optimisers."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aelfast.models import Generator
from aelfast.optim.gradients import gradient_norm
from aelfast.text.batches import Batch, Tokens
from aelfast.training.buckets import bucketed, bucketed_beside
from aelfast.training.cluster import Backward, Cluster, Losses
from aelfast.training.graphs import Graphs, Inputs
from aelfast.training.optimizer import Optimizer
from aelfast.training.stages.base import Phase, Stage, Totals

# The phases whose gradients go into one step of the optimisers, by their batches' numbers within the stage.
_Update = dict[int, Phase]


class _Logged(NamedTuple):
    names: list[str]
    values: Tensor


class _Prepared(NamedTuple):
    """A batch, and the same as a CUDA graph takes it."""

    batch: Batch
    tokens: int
    padded: Batch
    inputs: Inputs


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
        self.graphs = (
            Graphs[_Logged](cluster.device, stage.networks.zero_grad) if cluster.cuda_graphs else None
        )
        self._finite = torch.ones((), dtype=torch.bool, device=cluster.device)  # The step so far.
        self._rate_share = torch.ones((), device=cluster.device)
        self._ahead: dict[int, _Prepared] = {}

    def step(self, step: int, rate_share: float) -> Result:
        """It waits for a GPU once, at its end, unless it searches."""
        phases, logs, tokens = self.stage.phases(step), [], 0
        self._shared.manual_seed((self.seed + step) % 2**63)
        self.cluster.seed(self.seed, step, self.cluster.rank)
        replayed: _Update = {}
        for update in _updates(phases, step):
            if self.graphs and all(phase.graph is not None for phase in update.values()):
                logged, count = self._replay(self.graphs, update, rate_share)
                replayed |= update
            else:
                logged, count = self._run(update, rate_share)
            logs.append(logged)
            tokens += count
        self.stage.end_step()
        numbers = torch.cat([*(logged.values for logged in logs), self._finite.float()[None]])
        self._finite.fill_(True)
        # The host makes the next step's batches while the GPU works.
        self._ahead = {n + len(phases): self._prepare(n + len(phases), own) for n, own in replayed.items()}
        *found, finite = numbers.tolist()
        values = defaultdict(list)
        for name, value in zip((name for logged in logs for name in logged.names), found, strict=True):
            values[name].append(value)
        return Result({name: sum(own) / len(own) for name, own in values.items()}, tokens, bool(finite))

    def _rows(self, number: int, phase: Phase) -> np.ndarray:
        return phase.pairs.indices(number, self.stage.settings.batch_size, self.seed)

    def _run(self, update: _Update, rate_share: float) -> tuple[_Logged, int]:
        """The update's losses, and its number of tokens."""
        found = [self.add_gradients(phase, self._rows(number, phase)) for number, phase in update.items()]
        tokens = sum(int(totals.query_tokens + totals.reply_tokens) for _, totals in found)
        return self._update([losses for losses, _ in found], rate_share), tokens

    def _replay(self, graphs: Graphs[_Logged], update: _Update, rate_share: float) -> tuple[_Logged, int]:
        """`_run`, as a CUDA graph on batches that keep their padding."""
        phases, device = list(update.values()), self.cluster.device
        prepared = [self._ahead.get(number) or self._prepare(number, own) for number, own in update.items()]
        inputs = [each.inputs for each in prepared]
        for phase, each in zip(phases, prepared, strict=True):
            if phase.search:
                replies = phase.search(each.batch.query.to(device)).on_host()
                inputs.append(Inputs(bucketed_beside(replies, each.padded.reply)))

        def add_gradients(phase: Phase, batch: Batch, searched: Iterator[Tokens]) -> Losses:
            query, reply = batch.query.lengths, batch.reply.lengths
            totals = Totals(len(query), query.sum(), reply.sum(), parts=[batch])
            totals = totals._replace(searched=next(searched)) if phase.search else totals
            return self.backward(partial(phase.loss, batch, totals), 1.0, last=phase.update)

        def work(*given: Any) -> _Logged:
            add = partial(add_gradients, searched=iter(given[len(phases) :]))
            return self._update(list(map(add, phases, given)), self._rate_share)

        self._rate_share.fill_(rate_share)
        names, values = graphs.run(tuple(phase.graph for phase in phases), work, inputs)
        return _Logged(names, values.clone()), sum(each.tokens for each in prepared)

    def _prepare(self, number: int, phase: Phase) -> _Prepared:
        batch = phase.pairs.batch(self._rows(number, phase))
        padded = bucketed(batch)
        return _Prepared(batch, sum(int(side.lengths.sum()) for side in batch), padded, Inputs(padded))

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

    def _update(self, found: list[Losses], rate_share: float | Tensor) -> _Logged:
        """Step every optimiser that has gradients, or none if anything in the step has not been finite."""
        norms = {
            optimizer: gradient_norm(optimizer.parameters)
            for optimizer in self.optimizers.values()
            if any(parameter.grad is not None for parameter in optimizer.parameters)
        }
        self._finite &= torch.stack([*(losses["loss"] for losses in found), *norms.values()]).isfinite().all()
        for optimizer, norm in norms.items():
            optimizer.step(norm, rate_share, skip=~self._finite | (norm == 0))
            optimizer.zero_grad()
        values = [value for losses in found for value in losses.values()]
        return _Logged([name for losses in found for name in losses], torch.stack(values))


def _updates(phases: list[Phase], step: int) -> Iterator[_Update]:
    update: _Update = {}
    for number, phase in enumerate(phases, step * len(phases)):
        update[number] = phase
        if phase.update:
            yield update
            update = {}
