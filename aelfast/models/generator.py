"""What every model of replies offers to the trainer and to the decoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from aelfast.models.config import ModelConfig
from aelfast.models.sequences import compact, expand, pack_for, pad, with_data
from aelfast.nn import Rollout
from aelfast.nn.attention import Memory
from aelfast.nn.packed_tables import freeze
from aelfast.nn.projection import FrozenProjection
from aelfast.nn.sampled_loss import Candidates, sampled_cross_entropy
from aelfast.ops.linear_cross_entropy import linear_cross_entropy
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import GO, PAD

EMBEDDING_STD = 0.3

Replier = Callable[[Tokens, int, Tensor | None], Rollout]


class State(NamedTuple):
    """The decoder's `hidden` (R, H) and, with attention, the queries' `memory` and each row's query (R,)."""

    hidden: Tensor
    memory: Memory | None = None
    queries: Tensor | None = None  # None if row r is query r

    def select(self, rows: Tensor) -> "State":
        """The states of `rows`, which may repeat."""
        if self.memory is None:
            return State(self.hidden.index_select(0, rows))
        queries = rows if self.queries is None else self.queries.index_select(0, rows)
        return State(self.hidden.index_select(0, rows), self.memory, queries)


class Scored(NamedTuple):
    """Each word's `log_probs` (B, T) and the `features` (B, T, F) that predicted it.

    Both are zero past a reply, but for the features of a batch that keeps its padding.
    """

    log_probs: Tensor
    features: Tensor


def teacher_forcing(replies: Tokens) -> tuple[PackedSequence, PackedSequence]:
    """The ids that the decoder reads, and those that it is to predict."""
    previous = F.pad(replies.ids[:, :-1], (1, 0), value=GO)
    both = pack_for(torch.stack([previous, replies.ids], dim=2), replies)
    return with_data(both, both.data[:, 0]), with_data(both, both.data[:, 1])


class TiedProjection(nn.Module):
    """An output layer whose weight is the embedding table, which a state dict then holds only once."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self._unregistered = (embedding,)
        self.bias = nn.Parameter(torch.zeros(embedding.num_embeddings))

    @property
    def weight(self) -> Tensor:
        return self._unregistered[0].weight


class Generator(nn.Module, ABC):
    """p(reply | query), as the softmax of `projection` on the features of a recurrent decoder."""

    projection: nn.Linear | TiedProjection
    # With mixed units, the ids that have no text and announce a word in syllables.
    openers: Sequence[int] = ()

    def __init__(self, config: ModelConfig, vocabulary_size: int) -> None:
        super().__init__()
        # Not normal_, which on the meta device takes a second to import torch's compiler.
        bound = EMBEDDING_STD * 3**0.5
        table = torch.empty(vocabulary_size, config.embedding_size).uniform_(-bound, bound)
        self.embedding = nn.Embedding.from_pretrained(table, freeze=False)
        self.dropout = nn.Dropout(config.dropout)

    @abstractmethod
    def encode(self, words: PackedSequence, queries: Tokens) -> State:
        """The decoder's first state. `words` holds the table's rows for the ids of `queries`."""

    @abstractmethod
    def advance(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """One step on embedded `inputs` (B, D): the features (B, F) and the next state."""

    @abstractmethod
    def teacher_force(self, inputs: PackedSequence, state: State) -> Tensor:
        """The features (N, F) after each of the embedded `inputs`, in their packed order."""

    @abstractmethod
    def decoder_parameters(self) -> Iterator[nn.Parameter]:
        """The decoder's recurrent weights, which are all that an adversarial stage trains."""

    @abstractmethod
    def soft_reply(
        self,
        queries: Tokens,
        steps: int,
        lengths: Tensor | None = None,
        *,
        noise_std: float = 0.0,
        temperature: float = 1.0,
        straight_through: bool = False,
        stop_at_end: bool = False,
    ) -> Rollout:
        """A differentiable reply: each step's approximate embedding is the next step's input.

        The embeddings (B, steps, D) are zero past `lengths` (B,) and, with `stop_at_end`, past the end word.
        """

    def soft_replier(self, output: FrozenProjection, **settings: Any) -> Replier:
        """`soft_reply` with its keyword `settings`, for as long as the tables stay as `output` has them."""
        return partial(self.soft_reply, **settings)

    def embed_queries(self, queries: Tokens) -> Tensor:
        """(B, S, D): the vectors that the encoder reads."""
        return self.embedding(queries.ids)

    def start(self, queries: Tokens) -> State:
        """The state before a reply's first step, whose input is `GO`."""
        ids = pack_for(queries.ids, queries)
        return self.encode(with_data(ids, self.embedding(ids.data)), queries)

    def step(self, ids: Tensor, state: State) -> tuple[Tensor, State]:
        """Read `ids` (B,): the features (B, F) that predict the next words, and the next state."""
        return self.advance(self.embedding(ids), state)

    def frozen_output(
        self, dtype: torch.dtype | None = None, tolerance: float | None = None
    ) -> FrozenProjection:
        """The output layer, for as long as it stays unchanged."""
        return freeze(self.projection.weight, self.projection.bias, dtype, tolerance)

    def loss(
        self, batch: Batch, output: FrozenProjection | None = None, candidates: Candidates | None = None
    ) -> tuple[Tensor, int]:
        """The replies' summed negative log-likelihood, and their number of tokens, or of `places`.

        With the frozen `output`, there is no dropout before it. With `candidates`, it is a sampled softmax's.
        """
        features, packed = self._predict(batch)
        features, targets = compact(features, batch.reply), compact(packed.data, batch.reply)
        if output is not None:
            return output.cross_entropy(features, targets, reduction="sum", ignore_index=PAD), len(features)
        return self.cross_entropy(features, targets, candidates), len(features)

    def score(self, batch: Batch, output: FrozenProjection | None = None) -> Scored:
        """The log-probability of every word of every reply, under the frozen `output` if there is one."""
        features, targets = self._predict(batch)
        rows, ids = compact(features, batch.reply), compact(targets.data, batch.reply)
        options: dict[str, Any] = {"reduction": "none", "ignore_index": PAD}
        if output is None:
            weight, bias = self.projection.weight, self.projection.bias
            losses = linear_cross_entropy(rows, weight, ids, linear_bias=bias, **options)
        else:
            losses = output.cross_entropy(rows, ids, **options)
        parts, steps = (expand(-losses, batch.reply), features), batch.reply.ids.shape[1]
        return Scored(*(pad(with_data(targets, part), steps) for part in parts))

    def cross_entropy(self, features: Tensor, targets: Tensor, candidates: Candidates | None) -> Tensor:
        """The summed loss of `targets` (N,) under `features` (N, F). A target of `PAD` costs nothing."""
        features, weight, bias = self.dropout(features), self.projection.weight, self.projection.bias
        options: dict[str, Any] = {"reduction": "sum", "ignore_index": PAD}
        if candidates is None:
            return linear_cross_entropy(features, weight, targets, linear_bias=bias, **options)
        return sampled_cross_entropy(features, weight, bias, targets, candidates, **options)

    def tables(self) -> list[Tensor]:
        """The parameters that have a row for each word."""
        return list(dict.fromkeys([self.embedding.weight, self.projection.weight, self.projection.bias]))

    def look_up(self, batch: Batch) -> tuple[PackedSequence, PackedSequence, PackedSequence]:
        """The queries' embeddings, the decoder's embedded inputs, and its targets."""
        query = pack_for(batch.query.ids, batch.query)
        previous, targets = teacher_forcing(batch.reply)
        # Each call of the embedding costs a gradient the size of the table, so there is one for both sides.
        ids = [compact(query.data, batch.query), compact(previous.data, batch.reply)]
        words, inputs = self.embedding(torch.cat(ids)).split([len(side) for side in ids])
        words, inputs = expand(words, batch.query), expand(self.dropout(inputs), batch.reply)
        return with_data(query, words), with_data(previous, inputs), targets

    def _predict(self, batch: Batch) -> tuple[Tensor, PackedSequence]:
        words, inputs, targets = self.look_up(batch)
        return self.teacher_force(inputs, self.encode(words, batch.query)), targets
