"""The papers' equations for one sentence at a time, and tiny models to hold against them."""

import torch

from aelfast.models import ModelConfig, Networks
from aelfast.text.batches import Batch, Spellings, Tokens
from aelfast.text.vocabulary import END, GO, PAD, UNK

V, OPENER = 23, 4
KINDS = ["gru", "attention", "mixed"]


def networks(kind, seed=0, vocabulary=V, **settings):
    torch.manual_seed(seed)
    sizes = {"embedding_size": 6, "hidden_size": 7, "syllable_size": 2, "syllable_filters": (2, 4, 4)}
    config = ModelConfig("gru" if kind == "gru" else "attention", **{**sizes, **settings})
    built = Networks(config, vocabulary, [OPENER] if kind == "mixed" else [])
    # Large weights make every input matter, and leave no near-ties.
    for parameter in built.parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    built.generator.copy_gain = 1.5
    return built.eval()


def tokens(lengths, seed=0, mixed=False, vocabulary=V):
    """Random rows of these lengths. With `mixed`, every third word is open."""
    random = torch.Generator().manual_seed(seed)
    lengths = torch.tensor(lengths)
    ids = torch.randint(END + 1, vocabulary, (len(lengths), int(lengths.max())), generator=random)
    columns, last = torch.arange(ids.shape[1]), lengths[:, None] - 1
    ids = ids.where(columns < last, torch.where(columns == last, END, PAD))
    if not mixed:
        return Tokens(ids, lengths)
    places = ((columns < last) & (columns % 3 == 1)).nonzero(as_tuple=True)
    ids[places] = UNK
    syllables = torch.randint(1, vocabulary, (len(places[0]), 4), generator=random)
    syllables *= torch.arange(4) <= torch.arange(len(syllables))[:, None] % 4
    return Tokens(ids, lengths, Spellings(*places, syllables))


def batch(kind):
    return Batch(tokens([4, 1, 9, 6], 1, kind == "mixed"), tokens([2, 7, 1, 4], 2))


def rows_of(queries, start, stop):
    lengths, spellings = queries.lengths[start:stop], queries.spellings
    if spellings is not None:
        kept = (spellings.rows >= start) & (spellings.rows < stop)
        spellings = Spellings(
            spellings.rows[kept] - start, spellings.columns[kept], spellings.syllables[kept]
        )
    return Tokens(queries.ids[start:stop, : lengths.max()], lengths, spellings)


def gru_step(x, h, weight_ih, weight_hh, bias_ih, bias_hh):
    x_r, x_z, x_n = (weight_ih @ x + bias_ih).chunk(3)
    h_r, h_z, h_n = (weight_hh @ h + bias_hh).chunk(3)
    reset, update = torch.sigmoid(x_r + h_r), torch.sigmoid(x_z + h_z)
    return (1 - update) * torch.tanh(x_n + reset * h_n) + update * h


def cell_weights(module, suffix=""):
    return [getattr(module, name + suffix) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]


def run_gru(inputs, weights):
    states = [torch.zeros(weights[1].shape[1])]
    for x in inputs:
        states.append(gru_step(x, states[-1], *weights))
    return torch.stack(states[1:])


def spell(model, ids):
    cnn, (begin, end) = model.syllables, torch.eye(4)[2:]
    word = torch.stack([begin, *torch.nn.functional.pad(model.embedding.weight[ids, :2], (0, 2)), end])
    responses = [
        torch.conv1d(word.T, layer.weight.unflatten(1, (4, window)), layer.bias)
        for window, layer in enumerate(cnn.convolutions, 1)
    ]
    y = torch.cat([response.tanh().amax(1) for response in responses])
    t = cnn.gate(y).sigmoid()
    return cnn.resize(t * cnn.transform(y).relu() + (1 - t) * y)


def query_vectors(model, queries, row):
    vectors = list(model.embedding.weight[queries.ids[row, : queries.lengths[row]]])
    for owner, column, syllables in zip(*queries.spellings or [], strict=True):
        if owner == row:
            vectors[column] = spell(model, syllables[syllables != 0])
    return vectors


class Plain:
    """One row of a model. `step` maps an embedded word and a state to features and the next state."""

    def __init__(self, model, queries, row):
        self.model = model
        words = query_vectors(model, queries, row) if hasattr(model, "encoder") else None
        if words is None:
            self.first = torch.zeros(model.cell.hidden_size)
            return
        self.forward = run_gru(words, cell_weights(model.encoder, "_l0"))
        self.first = self.forward[-1]
        if hasattr(model, "bridge"):
            backward = run_gru(words[::-1], cell_weights(model.encoder, "_l0_reverse")).flip(0)
            self.memory = torch.cat([self.forward, backward, torch.stack(words)], dim=1)
            self.first = model.bridge(torch.cat([self.forward[-1], backward[0]])).tanh()

    def step(self, x, h):
        if not hasattr(self.model, "bridge"):
            h = gru_step(x, h, *cell_weights(self.model.cell))
            return h, h
        decoder = self.model.decoder
        attention = decoder.score(torch.tanh(decoder.query(h) + decoder.key(self.memory)))[:, 0].softmax(0)
        context = attention @ self.memory
        h = gru_step(torch.cat([x, context]), h, *cell_weights(decoder.cell))
        return self.read_out(h, context), h

    def read_out(self, h, context):
        free, gate = self.model.readout(torch.cat([h, context])).chunk(2)
        return free + self.model.copy_gain * torch.sigmoid(gate - 1) * context[2 * len(h) :]

    def logits(self, features):
        return features @ self.model.projection.weight.T + self.model.projection.bias

    def distributions(self, prefix):
        """(len(prefix) + 1, V): log p(word | query, the first t words of `prefix`) at each t."""
        h, rows = self.first, []
        for word in [GO, *prefix]:
            features, h = self.step(self.model.embedding.weight[word], h)
            rows.append(self.logits(features).log_softmax(0))
        return torch.stack(rows)

    def log_probs(self, words):
        return self.distributions(words[:-1])[range(len(words)), words]


def words_of(rows, row):
    return rows.ids[row, : rows.lengths[row]].tolist()


def assert_same_gradients(ours, theirs, inputs):
    inputs = list(inputs)
    for left, right in zip(
        *(torch.autograd.grad(loss, inputs, materialize_grads=True) for loss in (ours, theirs)), strict=True
    ):
        torch.testing.assert_close(left, right, rtol=1e-3, atol=1e-4)
