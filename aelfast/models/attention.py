"""Kim et al.'s generator: a bidirectional encoder, and a decoder with Bahdanau attention."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from aelfast.models.config import ModelConfig
from aelfast.models.generator import Generator, State, TiedProjection
from aelfast.models.sequences import pack, pad, with_data
from aelfast.models.syllables import SyllableCNN
from aelfast.nn import GRU, AttentionGRU, Rollout
from aelfast.ops.approximate_embedding import approximate_embedding
from aelfast.ops.linear_topk import linear_topk
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import END, GO, PAD


class AttentionSeq2Seq(Generator):
    """For word, syllable or mixed units; the last if `syllable_count` is not 0.

    The decoder's state and context are read out into the space of the embeddings, and the embedding table
    is the softmax's weight. Copying is then one map for all words, and need not be learned word by word.
    """

    def __init__(self, config: ModelConfig, vocabulary_size: int, syllable_count: int) -> None:
        super().__init__(config, vocabulary_size)
        width, hidden = config.embedding_size, config.hidden_size
        self.syllables = SyllableCNN(config, syllable_count) if syllable_count else None
        self.encoder = GRU(width, hidden, bidirectional=True)
        self.bridge = nn.Linear(2 * hidden, hidden)
        self.decoder = AttentionGRU(width, hidden, 2 * hidden, hidden)
        self.readout = nn.Linear(3 * hidden, width)
        self.projection = TiedProjection(self.embedding)

    def embed_queries(self, queries: Tokens) -> Tensor:
        return self._spell(self.embedding(queries.ids), queries)

    def encode(self, words: PackedSequence, queries: Tokens) -> State:
        encoded, last = self._read(words, queries)
        hidden = self.bridge(torch.cat([last[0], last[1]], dim=1)).tanh()
        return State(hidden, self.decoder.prepare(pad(encoded), queries.lengths))

    def advance(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        states, contexts = self.decoder(inputs[:, None], state.hidden, state.memory)
        return self.readout(torch.cat([states, contexts], dim=2)[:, 0]), State(states[:, 0], state.memory)

    def teacher_force(self, inputs: PackedSequence, state: State) -> Tensor:
        padded, lengths = nn.utils.rnn.pad_packed_sequence(inputs, batch_first=True)
        states, contexts = self.decoder(padded, state.hidden, state.memory, lengths.to(padded.device))
        return self.readout(pack(torch.cat([states, contexts], dim=2), lengths).data)

    def decoder_parameters(self) -> Iterator[nn.Parameter]:
        return self.decoder.parameters()

    def language_model_loss(self, batch: Batch) -> tuple[Tensor, int]:
        """The summed next-word losses of two language models, and their number of tokens.

        One is the forward encoder, on the queries. The other is the decoder, on the replies, with nothing
        to attend to. They share the embeddings, the read-out and the softmax.
        """
        words, inputs, targets = self.look_up(batch)
        rows, hidden = len(batch.query.ids), self.bridge.out_features
        forward = self._read(words, batch.query)[0].data[:, :hidden]
        next_words = pack(F.pad(batch.query.ids[:, 1:], (0, 1), value=PAD), batch.query.lengths)
        nothing = self.decoder.prepare(
            forward.new_zeros(rows, 1, 2 * hidden), torch.ones_like(batch.query.lengths)
        )
        features = [
            F.linear(forward, self.readout.weight[:, :hidden], self.readout.bias),
            self.teacher_force(inputs, State(forward.new_zeros(rows, hidden), nothing)),
        ]
        loss = self.cross_entropy(torch.cat(features), torch.cat([next_words.data, targets.data]), "sum")
        return loss, len(next_words.data) - rows + len(targets.data)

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
        table, bias = self.embedding.weight, self.projection.bias
        lengths = torch.full_like(queries.lengths, steps) if lengths is None else lengths.clamp(max=steps)
        words = lengths.new_zeros(len(lengths), steps)
        embeddings = table.new_zeros(len(lengths), steps, table.shape[1])
        rows = torch.arange(len(lengths), device=lengths.device)
        inputs, state = self.embedding(torch.full_like(rows, GO)), self.start(queries)
        for step in range(steps):
            going = (lengths[rows] > step).nonzero()[:, 0]
            if not len(going):
                break
            if len(going) < len(rows):
                rows, inputs, state = rows[going], inputs[going], state.select(going)
            features, state = self.advance(inputs, state)
            if noise_std:
                features = features + noise_std * torch.randn_like(features)
            inputs = approximate_embedding(features, table, table, bias, temperature=temperature)
            with torch.no_grad():
                likeliest = linear_topk(features, table, 1, bias)[1][:, 0]
            if straight_through:
                inputs = table.detach()[likeliest] + (inputs - inputs.detach())
            embeddings[rows, step], words[rows, step] = inputs.to(table.dtype), likeliest
            if stop_at_end:
                lengths[rows[likeliest == END]] = step + 1
        return Rollout(embeddings, words, lengths)

    def _read(self, words: PackedSequence, queries: Tokens) -> tuple[PackedSequence, Tensor]:
        """The encoder's states (N, 2H), and the last of each direction (2, B, H)."""
        if queries.spellings is not None:
            words = pack(self._spell(pad(words), queries), queries.lengths)
        return self.encoder(with_data(words, self.dropout(words.data)))

    def _spell(self, embedded: Tensor, queries: Tokens) -> Tensor:
        """`embedded` (B, S, D), with the syllable CNN's vector in the place of each open word."""
        spellings = queries.spellings
        if self.syllables is None or spellings is None:
            return embedded
        vectors = self.syllables(spellings.syllables)
        return embedded.index_put((spellings.rows, spellings.columns), vectors.to(embedded.dtype))
