"""The GRU, the attention decoder and the rollout against plain loops in float64, on every back end."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence

import aelfast
from aelfast.ops.linear import linear
from tests.accuracy import SHAPES, check_against_formula, problem
from tests.ops.strategies import DTYPES, LAYOUTS, SEEDS

BATCHES = st.sampled_from([3, 7, 20, 150])
WIDTHS = st.sampled_from([15, 32, 50, 77])


class Calling(nn.Module):
    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs):
        return self.function(self.module, *inputs)


def check_module(module, ours, formula, inputs):
    """As check_against_formula, for functions of (module, *inputs), with the parameters' gradients too."""
    names = [f"module.{name}" for name, _ in module.named_parameters()]

    def pure(function):
        return lambda *x: functional_call(
            Calling(module, function), dict(zip(names, x, strict=False)), x[len(names) :]
        )

    check_against_formula(pure(ours), pure(formula), [*module.parameters(), *inputs])


@given(
    st.sampled_from([1, 5, 24, 200, 401]),
    st.sampled_from([1, 33, 700]),
    st.sampled_from([2, 31, 330]),
    DTYPES,
    LAYOUTS,
    LAYOUTS,
)
def test_linear(device, rows, cols, depth, dtype, left, right):
    torch.manual_seed(rows)
    inputs = [torch.randn(shape).to(device, dtype) for shape in [(rows, depth), (cols, depth), (cols,)]]
    check_against_formula(lambda x, w, b: linear(left(x), right(w), b), F.linear, inputs)


@settings(max_examples=12)
@given(
    BATCHES,
    WIDTHS,
    WIDTHS,
    DTYPES,
    SEEDS,
    st.sampled_from(["time", "batch", "packed", "unbatched"]),
    st.booleans(),
    st.booleans(),
    st.integers(1, 2),
)
def test_gru_is_torchs(device, batch, width, hidden, dtype, seed, form, bidirectional, bias, layers):
    torch.manual_seed(seed)
    module = aelfast.nn.GRU(width, hidden, layers, bias, form == "batch", bidirectional=bidirectional).to(
        device, dtype
    )
    module.defers_to_cudnn = False
    shape = {"batch": (batch, 6), "unbatched": (6,)}.get(form, (6, batch))
    state = layers * (1 + bidirectional), *([] if form == "unbatched" else [batch]), hidden
    lengths = torch.randint(1, 7, (batch,))

    def through(forward):
        def run(module, sequences, state):
            if form != "packed":
                return forward(module, sequences, state)
            outputs, last = forward(
                module, pack_padded_sequence(sequences, lengths, enforce_sorted=False), state
            )
            return outputs.data, last

        return run

    inputs = [torch.randn(*shape, width).to(device, dtype), torch.randn(state).to(device, dtype)]
    check_module(module, through(aelfast.nn.GRU.forward), through(nn.GRU.forward), inputs)


def test_gru_shares_torchs_state_dict_initialisation_and_dropout():
    results = []
    for kind in (nn.GRU, aelfast.nn.GRU):
        torch.manual_seed(0)
        module = kind(5, 7, num_layers=3, dropout=0.5, bidirectional=True)
        sequences = torch.randn(4, 3, 5)
        results.append((module.state_dict(), module(sequences), module.eval()(sequences)))
    torch.testing.assert_close(*results)


def test_a_cell_runs_over_packed_sequences(device):
    cell, lengths = nn.GRUCell(9, 11, device=device), torch.tensor([2, 5, 1, 4])

    def ours(cell, sequences, state):
        return aelfast.nn.functional.gru(
            pack_padded_sequence(sequences, lengths, enforce_sorted=False), state, cell
        )[1]

    def formula(cell, sequences, state):
        for step, fed in enumerate(sequences):
            state = torch.where((step < lengths).to(device)[:, None], cell(fed, state), state)
        return state

    check_module(
        cell, ours, formula, [torch.randn(5, 4, 9, device=device), torch.randn(4, 11, device=device)]
    )


@settings(max_examples=10)
@given(BATCHES, WIDTHS, WIDTHS, st.sampled_from([1, 9, 20]), DTYPES, SEEDS, st.booleans())
def test_attention_decoder(device, batch, hidden, attention, positions, dtype, seed, uneven):
    torch.manual_seed(seed)
    module = aelfast.nn.AttentionGRU(10, hidden, 24, attention).to(device, dtype)
    module.score.weight.data *= 8
    heard, lengths = (
        torch.randint(1, positions + 1, (batch,)).to(device),
        torch.randint(6, (batch,)).to(device),
    )

    def ours(module, inputs, state, encoded):
        return module(inputs, state, module.prepare(encoded, heard), lengths if uneven else None)

    def bahdanau(module, inputs, state, encoded):
        steps = []
        for step in range(5):
            energy = module.score((module.key(encoded) + module.query(state)[:, None]).tanh())[..., 0]
            weights = energy.masked_fill(
                torch.arange(positions, device=device) >= heard[:, None], -torch.inf
            ).softmax(1)
            context = (weights[..., None] * encoded).sum(1)
            state = module.cell(torch.cat([inputs[:, step], context], 1), state)
            steps.append(torch.cat([state, context], 1) * ((step < lengths) | (not uneven))[:, None])
        return torch.stack(steps, 1).split([hidden, 24], 2)

    shapes = (batch, 5, 10), (batch, hidden), (batch, positions, 24)
    check_module(module, ours, bahdanau, [torch.randn(shape).to(device, dtype) for shape in shapes])


def make_decoder(
    words=300, hidden=32, width=20, shape="long-tailed", dtype=torch.float32, device="cpu", seed=0, **options
):
    _, weight, embedding, bias = problem(1, words, hidden, width, shape, seed=seed)
    projection = nn.Linear(hidden, words)
    projection.load_state_dict({"weight": weight, "bias": bias})
    parts = nn.GRUCell(width, hidden), projection, nn.Embedding.from_pretrained(embedding, freeze=False)
    return aelfast.nn.AELDecoder(*parts, **options).to(device, dtype)


def plain_rollout(decoder, fed, state, noise, found):
    """Equations 3 and 4, on the words and lengths that were `found`: a near-tie may fall either way."""
    outputs = []
    for step, shake in enumerate(noise):
        state = decoder.cell(fed, state)
        scores = decoder.projection(state + shake.to(state.dtype)) / decoder.temperature
        fed, running = scores.softmax(1) @ decoder.embedding.weight, step < found.lengths
        if scores.dtype == torch.float64:
            regret = scores.amax(1) - scores.gather(1, found.words[:, step, None])[:, 0]
            assert (regret <= 8 * torch.finfo(noise.dtype).eps * scores.abs().max())[running].all()
        if decoder.straight_through:
            fed = decoder.embedding(found.words[:, step]).detach() + (fed - fed.detach())
        outputs.append(fed * running[:, None])
    return torch.stack(outputs, 1)


@settings(max_examples=12)
@given(
    BATCHES,
    WIDTHS,
    WIDTHS,
    st.sampled_from(SHAPES),
    DTYPES,
    SEEDS,
    st.booleans(),
    st.sampled_from([1.0, 0.7]),
    st.sampled_from([None, 0]),
)
def test_rollout(device, batch, hidden, width, shape, dtype, seed, hard, temperature, end_id):
    torch.manual_seed(seed)
    options = {"noise_std": 0.25, "straight_through": hard, "temperature": temperature, "end_id": end_id}
    decoder = make_decoder(300, hidden, width, shape, dtype, device, seed, **options)
    inputs = [torch.randn(batch, size).to(device, dtype) for size in (width, hidden)]
    lengths = torch.tensor([4, 4, *torch.randint(6, (batch - 2,))])

    def ours(decoder, fed, state):
        torch.manual_seed(seed)
        return decoder.rollout(fed, state, 4, lengths)

    found = ours(decoder, *inputs)
    torch.manual_seed(seed)
    noise = torch.randn(4, batch, hidden, dtype=dtype, device=device) * 0.25
    for words, length, limit in zip(
        found.words.tolist(), found.lengths.tolist(), lengths.clamp(max=4).tolist(), strict=True
    ):
        assert length == (words.index(end_id) + 1 if end_id in words[:limit] else limit)
    check_module(decoder, lambda *x: ours(*x).embeddings, lambda *x: plain_rollout(*x, noise, found), inputs)


def test_noise_is_for_training_only_and_fresh_each_call(device):
    decoder = make_decoder(noise_std=0.5, device=device)
    layer = aelfast.nn.ApproximateEmbedding(decoder.projection, decoder.embedding, 0.5)
    fed, state = torch.randn(3, 20, device=device), torch.randn(3, 32, device=device)
    for module, inputs in ((decoder, (fed, state, 3)), (layer, (state,))):
        assert not torch.equal(module(*inputs), module(*inputs))
        quiet = copy.deepcopy(module)
        quiet.noise_std = 0.0
        assert torch.equal(module.eval()(*inputs), quiet(*inputs))


@pytest.mark.parametrize(("batch", "steps"), [(0, 3), (3, 0)])
def test_an_empty_rollout(device, batch, steps):
    decoder, state = make_decoder(device=device), torch.randn(batch, 32, device=device, requires_grad=True)
    outputs = decoder(torch.randn(batch, 20, device=device), state, steps)
    outputs.sum().backward()
    assert outputs.shape == (batch, steps, 20)
    assert not decoder.cell.weight_hh.grad.any()
