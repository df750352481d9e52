"""Kim et al.'s generator: a bidirectional encoder, and a decoder with Bahdanau attention."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from aelfast.models.config import ModelConfig
from aelfast.models.generator import EMBEDDING_STD, Generator, State, TiedProjection
from aelfast.models.linear import Linear
from aelfast.models.sequences import compact, lengths_of, pack_as, pad, read, with_data
from aelfast.models.syllables import SyllableCNN
from aelfast.nn import GRU, AttentionGRU, Rollout
from aelfast.nn.attention import Memory
from aelfast.nn.sampled_loss import Candidates
from aelfast.ops.approximate_embedding import approximate_embedding
from aelfast.ops.linear_topk import linear_topk
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import END, GO, PAD

# With its gate wide open and the attention sharp, the read-out starts by adding this to that word's logit.
_COPY_LOGIT = 36.0


class AttentionSeq2Seq(Generator):
    """For word, syllable or mixed units; the last if there are `openers`.

    The softmax's weight is the embedding table, and the memory holds each word's vector beside the encoder's
    states. So one gate on the attended vector copies any word, and need not be learned word by word.
    """

    def __init__(self, config: ModelConfig, vocabulary_size: int, openers: Sequence[int] = ()) -> None:
        super().__init__(config, vocabulary_size)
        width, hidden = config.embedding_size, config.hidden_size
        self.openers = openers
        self.memory_size = 2 * hidden + width
        self.copy_gain = _COPY_LOGIT / (width * EMBEDDING_STD**2)
        self.syllables = SyllableCNN(config) if openers else None
        self.encoder = GRU(width, hidden, bidirectional=True)
        self.encoder.defers_to_cudnn = False
        self.bridge = nn.Linear(2 * hidden, hidden)
        self.decoder = AttentionGRU(width, hidden, self.memory_size, hidden)
        self.readout = Linear(hidden + self.memory_size, 2 * width)
        self.projection = TiedProjection(self.embedding)

    @torch.no_grad()
    def start_spelling(self, syllable_ids: Sequence[int]) -> None:
        """Give each syllable a row that repeats the short embedding which the CNN reads from its start.

        The CNN starts by laying a word's syllables side by side. Opening the read-out's gate on one such
        stretch of the vector then says that syllable, and the decoder need only learn to count.
        """
        if self.syllables is None:
            return
        table, size = self.embedding.weight, self.syllables.size
        # Of equal length, since a softmax can never put a short vector among longer ones first.
        codes = F.normalize(table[list(syllable_ids), :size]) * 2 * EMBEDDING_STD * size**0.5
        table[list(syllable_ids)] = codes[:, torch.arange(table.shape[1]) % size]
        self.syllables.start_as_speller()

    def embed_queries(self, queries: Tokens) -> Tensor:
        return self._spell(self.embedding(queries.ids), queries)

    def encode(self, words: PackedSequence, queries: Tokens) -> State:
        encoded, last = self._read(words, queries)
        hidden = self.bridge(torch.cat([last[0], last[1]], dim=1)).tanh()
        return State(hidden, self.decoder.prepare(pad(encoded), queries.lengths))

    def advance(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, memory, queries = state
        assert memory is not None
        if queries is not None and not torch.is_grad_enabled():
            hidden, context = self.decoder.step(inputs, hidden, memory, queries)
        else:
            # Gradients need a row of memory for each row of the state.
            if queries is not None:
                memory, queries = Memory(*(part.index_select(0, queries) for part in memory)), None
            hidden, context = (part[:, 0] for part in self.decoder(inputs[:, None], hidden, memory))
        return self._read_out(torch.cat([hidden, context], dim=1)), State(hidden, memory, queries)

    def teacher_force(self, inputs: PackedSequence, state: State) -> Tensor:
        states, contexts = self.decoder(pad(inputs), state.hidden, state.memory, lengths_of(inputs))
        return self._read_out(pack_as(torch.cat([states, contexts], dim=2), inputs).data)

    def decoder_parameters(self) -> Iterator[nn.Parameter]:
        return self.decoder.parameters()

    def language_model_loss(self, batch: Batch, candidates: Candidates | None = None) -> tuple[Tensor, int]:
        """The summed next-word losses of two language models, and their number of tokens.

        One is the forward encoder, on the queries. The other is the decoder, on the replies, with nothing
        to attend to. They share the embeddings, the read-out and the softmax.
        """
        words, inputs, targets = self.look_up(batch)
        rows, hidden = len(batch.query.ids), self.bridge.out_features
        forward = compact(self._read(words, batch.query)[0].data[:, :hidden], batch.query)
        next_words = pack_as(F.pad(batch.query.ids[:, 1:], (0, 1), value=PAD), words)
        nothing = self.decoder.prepare(
            forward.new_zeros(rows, 1, self.memory_size), torch.ones_like(batch.query.lengths)
        )
        features = [
            self._read_out(F.pad(forward, (0, self.memory_size))),
            compact(self.teacher_force(inputs, State(forward.new_zeros(rows, hidden), nothing)), batch.reply),
        ]
        ids = torch.cat([compact(next_words.data, batch.query), compact(targets.data, batch.reply)])
        return self.cross_entropy(torch.cat(features), ids, candidates), len(ids) - rows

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
        """Each word's two encoder states and own vector (N, 2H + D), and the last states (2, B, H)."""
        if queries.spellings is not None:
            words = pack_as(self._spell(pad(words), queries), words)
        vectors = self.dropout(words.data)
        states, last = read(self.encoder, with_data(words, vectors), queries.lengths)
        return with_data(words, torch.cat([states, vectors.to(last.dtype)], dim=1)), last

    def _read_out(self, joined: Tensor) -> Tensor:
        """The features (N, D) of the decoder's states and contexts, `joined` (N, 3H + D)."""
        free, gate = self.readout(joined).chunk(2, dim=1)
        # The shift leaves the gate mostly shut at first.
        return free + self.copy_gain * (gate - 1).sigmoid() * joined[:, -free.shape[1] :]

    def _spell(self, embedded: Tensor, queries: Tokens) -> Tensor:
        """`embedded` (B, S, D), with the syllable CNN's vector in the place of each open word."""
        spellings = queries.spellings
        if self.syllables is None or spellings is None:
            return embedded
        syllables = self.embedding(spellings.syllables)[..., : self.syllables.size]
        vectors = self.syllables(syllables, (spellings.syllables != PAD).sum(1))
        return embedded.index_put((spellings.rows, spellings.columns), vectors.to(embedded.dtype))
