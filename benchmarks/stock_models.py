"""Our models with stock PyTorch in the place of each of our ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from aelfast.models.attention import AttentionSeq2Seq
from aelfast.models.generator import Generator, State
from aelfast.models.seq2seq import Seq2Seq
from aelfast.models.sequences import within
from aelfast.nn import AttentionGRU, Rollout
from aelfast.nn.attention import Memory
from aelfast.nn.projection import FrozenProjection
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import END, GO, PAD
from benchmarks import stock


class Ops(NamedTuple):
    """Rivals from `stock`."""

    loss: Callable[..., Tensor] = stock.loss
    embed: Callable[..., Tensor] = stock.embed
    topk: Callable[..., Any] = stock.topk
    sample: Callable[..., Any] = stock.sample
    attention_step: Callable[..., Any] = stock.attention_step


def for_graphs(compiled: bool) -> Ops:
    """The ops that a CUDA graph can hold."""
    if not compiled:
        return Ops(_loss_of_words, sample=_sample_by_gumbel)
    loss, embed, attention_step = (
        torch.compile(op, dynamic=False) for op in (_loss_of_words, stock.embed, stock.attention_step)
    )
    return Ops(loss, embed, stock.topk, torch.compile(_sample_by_gumbel, dynamic=True), attention_step)


def _loss_of_words(
    hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor, reduction: str = "mean"
) -> Tensor:
    """`stock.loss`, where the padding that a graph's batches keep costs nothing."""
    losses = F.cross_entropy(F.linear(hidden, weight, bias), target, ignore_index=PAD, reduction="none")
    return losses.float().mean() if reduction == "mean" else losses


def _sample_by_gumbel(hidden: Tensor, weight: Tensor, bias: Tensor) -> tuple[None, Tensor]:
    """A GPU draws noise faster than it sums along a row. The trainer needs no log-probabilities."""
    scores = F.linear(hidden, weight, bias)
    return None, torch.empty_like(scores, dtype=torch.float32).exponential_().log_().sub_(scores).argmin(1)


def adopt(model: Generator, ops: Ops) -> None:
    model.encoder.__class__ = nn.GRU
    if isinstance(model, AttentionSeq2Seq):
        model.__class__, model.decoder.__class__, model.decoder.ops = (
            StockAttentionSeq2Seq,
            StockAttention,
            ops,
        )
    else:
        model.__class__ = StockSeq2Seq
        # Kept out of the module's registers: the layer runs the cell's own weights.
        vars(model)["layer"] = layer = nn.GRU(model.cell.input_size, model.cell.hidden_size)
        for name, parameter in model.cell.named_parameters():
            setattr(layer, f"{name}_l0", parameter)
    model.ops = ops


def _cast(table: Tensor) -> Tensor:
    device = table.device.type
    return table.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else table


class StockOutput(FrozenProjection):
    def __init__(self, weight: Tensor, bias: Tensor, ops: Ops) -> None:
        super().__init__(weight, bias.to(weight.dtype))
        self.ops = ops

    def _call(
        self, op: Callable[..., Any], hidden: Tensor, bias: Tensor | None, *rest: Any, **named: Any
    ) -> Any:
        with torch.autocast(hidden.device.type, enabled=False):
            return op(hidden.to(self.weight.dtype), self.weight, bias, *rest, **named)

    def topk(self, hidden: Tensor, k: int) -> Any:
        log_probs, ids = self._call(self.ops.topk, hidden, self.bias, k)
        return log_probs.float(), ids

    def sample(self, hidden: Tensor, **_: Any) -> Any:
        return self._call(self.ops.sample, hidden, self.bias)

    def cross_entropy(self, hidden: Tensor, target: Tensor, *, reduction: str = "mean", **_: Any) -> Tensor:
        if reduction == "none":
            return self._call(self.ops.loss, hidden, self.bias, target, reduction="none").float()
        return self._call(self.ops.loss, hidden, self.bias, target).float() * len(target) ** (
            reduction == "sum"
        )


class StockLosses(Generator):
    ops: Ops

    def frozen_output(
        self, dtype: torch.dtype | None = None, tolerance: float | None = None
    ) -> FrozenProjection:
        return StockOutput(self.projection.weight.detach().to(dtype), self.projection.bias.detach(), self.ops)

    def cross_entropy(self, features: Tensor, targets: Tensor, candidates: object) -> Tensor:
        assert candidates is None
        output = StockOutput(_cast(self.projection.weight), self.projection.bias, self.ops)
        return output.cross_entropy(self.dropout(features), targets, reduction="sum")


class StockSeq2Seq(StockLosses, Seq2Seq):
    _predict = Generator._predict

    def teacher_force(self, inputs: PackedSequence, state: State) -> Tensor:
        first = state.hidden[None].to(inputs.data.dtype)
        if inputs.sorted_indices is None:
            return self.layer(inputs.data.unflatten(0, (-1, first.shape[1])), first)[0].flatten(0, 1)
        return self.layer(inputs, first)[0].data

    def advance(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        hidden = self.cell(inputs, state.hidden)
        return hidden, State(hidden)

    def soft_replier(self, output: FrozenProjection, **settings: Any) -> Callable[..., Rollout]:
        tables = [_cast(table) for table in (*self.projection.parameters(), self.embedding.weight)]
        aligned = F.pad(tables[2], (0, -tables[2].shape[1] % 16)) if tables[2].is_cuda else None

        def reply(queries: Tokens, steps: int, lengths: Tensor | None) -> Rollout:
            if queries.places is None:
                return self._roll(*tables, queries, steps, lengths, **settings)
            return self._roll_every_row(*tables[:2], aligned, queries, steps, lengths, **settings)

        return reply

    def _roll_every_row(
        self,
        weight: Tensor,
        bias: Tensor,
        table: Tensor,
        queries: Tokens,
        steps: int,
        lengths: Tensor | None,
        **settings: Any,
    ) -> Rollout:
        """For a CUDA graph, which cannot drop rows. The `table` is padded to a width that cuBLAS likes."""
        state, width = self.start(queries).hidden, self.cell.input_size
        fed, outputs, tops = table[GO, :width].expand(len(state), -1), [], []
        for noise in settings["noise_std"] * torch.randn(steps, *state.shape, device=state.device):
            state = self.cell(fed, state)
            with torch.autocast(state.device.type, enabled=False):
                tables = (state + noise).to(weight.dtype), weight, table, bias
                if settings["straight_through"]:
                    fed, top = self.ops.embed(*tables, with_top=True)
                    fed = table[top] + (fed - fed.detach())
                    tops.append(top)
                else:
                    fed = self.ops.embed(*tables)
            outputs.append(fed := fed[:, :width])
        lengths = torch.full_like(queries.lengths, steps) if lengths is None else lengths.clamp(max=steps)
        words = torch.stack(tops, 1) if tops else lengths.new_zeros(len(lengths), steps)
        lengths = lengths.minimum(((words == END).cumsum(1) == 0).sum(1) + 1)
        return Rollout(torch.stack(outputs, 1) * within(lengths, steps)[..., None], words, lengths)

    def _roll(
        self,
        weight: Tensor,
        bias: Tensor,
        table: Tensor,
        queries: Tokens,
        steps: int,
        lengths: Tensor | None,
        **settings: Any,
    ) -> Rollout:
        lengths = torch.full_like(queries.lengths, steps) if lengths is None else lengths.clamp(max=steps)
        rows, state = torch.arange(len(lengths), device=lengths.device), self.start(queries).hidden
        fed, words, outputs = table[GO].expand(len(rows), -1), lengths.new_zeros(len(rows), steps), []
        for step in range(steps):
            going = lengths[rows] > step
            rows, fed, state = rows[going], fed[going], state[going]
            if not len(rows):
                break
            state = self.cell(fed, state)
            noisy = (state + settings["noise_std"] * torch.randn_like(state)).to(weight.dtype)
            with torch.autocast(noisy.device.type, enabled=False):
                if settings["straight_through"]:
                    fed, top = self.ops.embed(noisy, weight, table, bias, with_top=True)
                    fed, words[rows, step] = table[top] + (fed - fed.detach()), top
                    lengths[rows[top == END]] = step + 1
                else:
                    fed = self.ops.embed(noisy, weight, table, bias)
            outputs.append(fed.new_zeros(len(lengths), fed.shape[1]).index_copy(0, rows, fed))
        return Rollout(torch.stack(outputs, 1), words, lengths)


class StockAttentionSeq2Seq(StockLosses, AttentionSeq2Seq):
    pass


class StockAttention(AttentionGRU):
    ops: Ops

    def prepare(self, encoded: Tensor, lengths: Tensor) -> Memory:
        return Memory(encoded, self.key(encoded), encoded, lengths)

    def forward(
        self, inputs: Tensor, state: Tensor, memory: Memory, lengths: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Dropping rows copies their memory's gradient, so it waits until half of them have finished."""
        if lengths is None:
            padding, steps = ~within(memory.lengths, memory.keys.shape[1]), []
            for column in inputs.transpose(0, 1).contiguous():
                steps.append(
                    self.ops.attention_step(self, column, state, memory.keys, memory.encoded, padding)
                )
                state = steps[-1][0]
            return tuple(torch.stack(part, 1) for part in zip(*steps, strict=True))
        lengths, order = lengths.sort(descending=True)
        inputs, state, encoded, keys = (part[order] for part in (inputs, state, memory.encoded, memory.keys))
        padding = torch.arange(encoded.shape[1], device=order.device) >= memory.lengths[order, None]
        outputs, lengths = [], lengths.cpu()
        for step, column in enumerate(inputs.unbind(1)):
            if 2 * (rows := int((lengths > step).sum())) <= len(state):
                state, keys, encoded, padding = (part[:rows] for part in (state, keys, encoded, padding))
            state, context = self.ops.attention_step(
                self, column[: len(state)], state, keys, encoded, padding
            )
            outputs.append(torch.cat([state, context], 1))
        both = nn.utils.rnn.pad_sequence(outputs)[order.argsort()]
        return both.split([state.shape[1], encoded.shape[2]], 2)
