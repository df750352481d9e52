"""Xu et al.'s generator, and the language model of replies that is its decoder alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from aelfast.models.config import ModelConfig
from aelfast.models.generator import Generator, Replier, State, teacher_forcing
from aelfast.models.sequences import pack, read, with_data
from aelfast.models.word_types import WordTypes
from aelfast.nn import GRU, AELDecoder, PackedDecoder, Rollout
from aelfast.nn.functional import gru, gru_layer
from aelfast.nn.packed_tables import PackedTables
from aelfast.nn.projection import FrozenProjection
from aelfast.ops._checks import autocast
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import END, GO


class LanguageModel(Generator):
    """A GRU that starts from zero, whatever the query."""

    projection: nn.Linear

    def __init__(self, config: ModelConfig, vocabulary_size: int) -> None:
        super().__init__(config, vocabulary_size)
        self.cell = nn.GRUCell(config.embedding_size, config.hidden_size)
        self.projection = nn.Linear(config.hidden_size, vocabulary_size)

    def encode(self, words: PackedSequence, queries: Tokens) -> State:
        return State(words.data.new_zeros(len(queries.ids), self.cell.hidden_size))

    def advance(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        if inputs.is_cuda and not torch.is_autocast_enabled("cuda"):
            hidden = self.cell(inputs, state.hidden)  # One step does not repay loading the weights on chip.
        else:
            # Unlike the cell's own forward, `gru` rounds a row the same way in a batch of any size.
            _, hidden = gru(PackedSequence(inputs, torch.tensor([len(inputs)])), state.hidden, self.cell)
        return hidden, State(hidden)

    def teacher_force(self, inputs: PackedSequence, state: State) -> Tensor:
        return gru(inputs, state.hidden, self.cell)[0].data

    def decoder_parameters(self) -> Iterator[nn.Parameter]:
        return self.cell.parameters()

    def soft_reply(
        self, queries: Tokens, steps: int, lengths: Tensor | None = None, **settings: Any
    ) -> Rollout:
        return self._roll_out(self._decoder(**settings), queries, steps, lengths)

    def soft_replier(self, output: FrozenProjection, **settings: Any) -> Replier:
        decoder = self._decoder(**settings)
        if not isinstance(output, PackedTables):
            return partial(self._roll_out, decoder.packed())
        return partial(self._roll_out, PackedDecoder(decoder, output.with_embedding(self.embedding.weight)))

    def _decoder(self, stop_at_end: bool = False, **settings: Any) -> AELDecoder:
        return AELDecoder(
            self.cell, self.projection, self.embedding, end_id=END if stop_at_end else None, **settings
        )

    def _roll_out(
        self, decoder: AELDecoder | PackedDecoder, queries: Tokens, steps: int, lengths: Tensor | None
    ) -> Rollout:
        go = self.embedding(torch.full_like(queries.lengths, GO))
        return decoder.rollout(go, self.start(queries).hidden, steps, lengths)


class Seq2Seq(LanguageModel):
    """The same decoder, started from a GRU encoder's last state."""

    def __init__(self, config: ModelConfig, vocabulary_size: int) -> None:
        super().__init__(config, vocabulary_size)
        self.encoder = GRU(config.embedding_size, config.hidden_size)
        self.encoder.defers_to_cudnn = False

    def encode(self, words: PackedSequence, queries: Tokens) -> State:
        _, last = read(self.encoder, with_data(words, self.dropout(words.data)), queries.lengths)
        return State(last[0])

    def _predict(self, batch: Batch) -> tuple[Tensor, PackedSequence]:
        """Without dropout, a word's share of the gates is the same wherever it stands.

        That product is most of a GRU's arithmetic, and only about a third of a batch's words are distinct.
        A GPU would have to wait for the host to find them.
        """
        if not batch.query.ids.is_cpu or batch.query.places is not None or (self.training and self.dropout.p):
            return super()._predict(batch)
        query, (previous, targets) = pack(batch.query.ids, batch.query.lengths), teacher_forcing(batch.reply)
        heard, said = WordTypes.of(query.data), WordTypes.of(previous.data)
        embedded = autocast(self.embedding(torch.cat([heard.ids, said.ids])))
        words, inputs = embedded.split([len(heard.ids), len(said.ids)])
        state = embedded.new_zeros(len(batch.query.ids), self.cell.hidden_size)
        state = gru_layer(self.encoder, "_l0", words, query.batch_sizes, state, spread=heard.spread)[1]
        state = state.index_select(0, cast(Tensor, query.unsorted_indices)[previous.sorted_indices])
        return gru_layer(self.cell, "", inputs, previous.batch_sizes, state, spread=said.spread)[0], targets
