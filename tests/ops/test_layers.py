"""A module gives what calling its layers gives, whatever hooks or adapters they carry."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_sequence

import aelfast
from aelfast.nn import layers
from tests.accuracy import error, problem, with_gradients
from tests.ops.test_composition import Recorder

WORDS, HIDDEN = 53, 12


class Adapter(nn.Module):
    """Mixed into a layer's class, adds a low-rank term to its output."""

    def forward(self, *inputs):
        output = super().forward(*inputs)
        return output + F.linear(F.linear(output.tanh().to(self.down.dtype), self.down), self.up)


def adapt(layer, name):
    width = next(
        getattr(layer, n) for n in ("out_features", "embedding_dim", "hidden_size") if hasattr(layer, n)
    )
    layer.__class__ = type("Adapted", (Adapter, type(layer)), {})
    layer.down, layer.up = nn.Parameter(torch.randn(2, width) / 3), nn.Parameter(torch.randn(width, 2) / 3)


def old_weight_norm(layer, name):
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(layer, name)


def spectral_norm(layer, name):
    (hook,) = nn.utils.spectral_norm(layer, name)._forward_pre_hooks.values()
    hook(layer, ())  # Until its first power iteration, the norm is a random number.


# These change a weight, so the kernels still run.
REWEIGHTED = {
    "prune": partial(prune.l1_unstructured, amount=0.5),
    "weight_norm": old_weight_norm,
    "spectral_norm": spectral_norm,
    "parametrized": parametrizations.weight_norm,
}
CHANGES = REWEIGHTED | {
    "adapter": adapt,
    "hook": lambda layer, _: layer.register_forward_hook(lambda _, inputs, output: output * 1.5),
    "input hook": lambda layer, _: layer.register_forward_pre_hook(
        lambda _, x: (-x[0] if x[0].is_floating_point() else WORDS - 1 - x[0], *x[1:])
    ),
    "replaced forward": lambda layer, _: setattr(layer, "forward", lambda *x, f=layer.forward: f(*x) + 0.5),
}


def embed(module, hidden):
    return (module.projection(hidden) / module.temperature).softmax(-1) @ module.embedding(
        torch.arange(WORDS)
    )


def decode(module, x):
    state, fed, outputs = x, x.flip(1), []
    for _ in range(3):
        state = module.cell(fed, state)
        outputs.append(fed := embed(module, state))
    return torch.stack(outputs, 1)


def sequences(x):
    return torch.stack([x, x.flip(1), -x], 1)


def attend(module, x):
    encoded, state, states = sequences(x), x, []
    for inputs in encoded.unbind(1):
        weights = module.score((module.query(state)[:, None] + module.key(encoded[:, :2])).tanh()).softmax(1)
        states.append(state := module.cell(torch.cat([inputs, (weights * encoded[:, :2]).sum(1)], 1), state))
    return torch.stack(states, 1) * (torch.arange(3) < torch.tensor([1, 3, 2, 3, 3])[:, None])[..., None]


def fused_attention(module, x):
    return module(sequences(x), x, module.prepare(sequences(x), [2] * 5), [1, 3, 2, 3, 3])[0]


def teacher_force(module, x):
    return torch.cat([first := module.cell(x[:2], x[3:]), module.cell(x[2:3], first[:1])])


def fused_gru(module, x):
    return aelfast.nn.functional.gru(pack_sequence([x[[0, 2]], x[[1]]]), x[3:], module.cell)[0].data


def tables():
    return nn.Linear(HIDDEN, WORDS), nn.Embedding(WORDS, HIDDEN)


TARGETS = torch.tensor([[3, 1, 4, -100, 5]])
# A module, how it is called, and the same by calling its layers.
MODULES = {
    "embedding": (
        lambda: aelfast.nn.ApproximateEmbedding(*tables(), temperature=0.5),
        nn.Module.__call__,
        embed,
    ),
    "decoder": (
        lambda: aelfast.nn.AELDecoder(nn.GRUCell(HIDDEN, HIDDEN), *tables(), temperature=0.5),
        lambda module, x: module(x.flip(1), x, 3),
        decode,
    ),
    "loss": (
        lambda: aelfast.nn.LinearCrossEntropyLoss(HIDDEN, WORDS, bias=True, reduction="none"),
        lambda module, x: module(x[None], TARGETS),
        lambda module, x: F.cross_entropy(module.linear(x), TARGETS[0], reduction="none")[None],
    ),
    "attention": (lambda: aelfast.nn.AttentionGRU(HIDDEN, HIDDEN, HIDDEN, 7), fused_attention, attend),
    "gru": (lambda: nn.ModuleDict({"cell": nn.GRUCell(HIDDEN, HIDDEN)}), fused_gru, teacher_force),
}
PLACES = [(kind, name) for kind, (make, *_) in MODULES.items() for name, _ in make().named_children()]


def changed(kind, name, change):
    module = MODULES[kind][0]()
    CHANGES[change](getattr(module, name), "weight_hh" if name == "cell" else "weight")
    return module.eval()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("kind", "name"), PLACES)
def test_results_and_gradients_are_those_of_calling_the_layers(kind, name, change):
    module, x = changed(kind, name, change), torch.randn(5, HIDDEN, requires_grad=True)
    module.load_state_dict(changed(kind, name, change).state_dict())

    def results(call):
        output = call(module, x)
        return output, *torch.autograd.grad(output.sin().sum(), [x, *module.parameters()])

    with Recorder() as recorder:
        ours = results(MODULES[kind][1])
    torch.testing.assert_close(ours, results(MODULES[kind][2]), rtol=2e-4, atol=2e-5)
    if change in REWEIGHTED or name == "embedding":
        assert recorder.calls


@pytest.mark.parametrize(("kind", "name"), PLACES)
@pytest.mark.parametrize("autocast", [False, True])
def test_an_adapter_in_bfloat16(kind, name, autocast):
    module, x = changed(kind, name, "adapter").bfloat16(), torch.randn(5, HIDDEN).bfloat16()
    exact = MODULES[kind][2](copy.deepcopy(module).double(), x.double())
    with torch.autocast("cpu", enabled=autocast):
        found = MODULES[kind][1](*((module.float(), x.float()) if autocast else (module, x)))
    assert found.dtype == (torch.float32 if kind == "loss" else torch.bfloat16)
    assert error(found, exact) < 0.03


def test_a_decoding_step_calls_the_attentions_layers():
    module, x = changed("attention", "query", "adapter"), torch.randn(5, HIDDEN)
    rows = torch.tensor([4, 4, 0])
    state, _ = module.step(x[rows], x[rows], module.prepare(sequences(x), [2] * 5), rows)
    torch.testing.assert_close(state, attend(module, x)[rows, 0])


def test_a_hook_on_every_module_is_run():
    module, x = MODULES["embedding"][0](), torch.randn(5, HIDDEN)
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: -y if type(m) is nn.Linear else y):
        torch.testing.assert_close(module(x), embed(module, x))


def test_a_pack_takes_the_pruned_weight_and_refuses_an_adapter():
    module, x = changed("decoder", "projection", "prune").requires_grad_(False), torch.randn(5, HIDDEN)
    module.load_state_dict(changed("decoder", "projection", "prune").state_dict())
    torch.testing.assert_close(module.packed()(x.flip(1), x, 3), decode(module, x))
    with pytest.raises(ValueError, match="merge any adapter"):
        changed("decoder", "projection", "adapter").requires_grad_(False).packed()


@pytest.mark.parametrize("change", ["prune", "adapter"])
def test_it_compiles(change):
    module, x = changed("embedding", "projection", change), torch.randn(5, HIDDEN)
    module.load_state_dict(changed("embedding", "projection", change).state_dict())
    torch.testing.assert_close(torch.compile(module, backend="aot_eager")(x), embed(module, x))


def test_wrong_layers_and_temperatures_name_their_cause():
    projection, embedding = tables()
    with pytest.raises(ValueError, match=r"embedding must be an nn\.Embedding, not Linear"):
        aelfast.nn.ApproximateEmbedding(projection, projection)
    with pytest.raises(ValueError, match=r"projection must be an nn\.Linear, not Parameter"):
        aelfast.nn.AELDecoder(nn.GRUCell(HIDDEN, HIDDEN), projection.weight, embedding)
    with pytest.raises(ValueError, match="temperature must be a Python number, not a Tensor"):
        aelfast.nn.ApproximateEmbedding(projection, embedding, temperature=torch.tensor(0.5))(
            torch.ones(HIDDEN)
        )


def offset_head(rows, width):
    """Logits near -100, as GPT-2's are, where bfloat16 has steps of 0.5."""
    hidden, weight, embedding, _ = problem(rows, 3001, width, width)
    hidden[:, 0], weight[:, 0] = 100, -1
    return [tensor.bfloat16() for tensor in (hidden, weight, embedding)]


def second_order(function):
    """The gradient of `function` for its first input, by the path of create_graph=True."""

    def gradient(hidden, *tables):
        output = function(hidden, *tables)
        upstream = torch.arange(output.numel()).view_as(output) % 3 - 1
        return torch.autograd.grad(output, hidden, upstream.to(output), create_graph=True)[0][:, 1:]

    return gradient


def called(hidden, weight, embedding):
    projection = nn.Linear(*weight.shape[::-1], bias=False)
    projection.register_forward_hook(lambda *_: None)
    module = aelfast.nn.ApproximateEmbedding(projection, nn.Embedding(*embedding.shape))
    assert not layers.fusable(projection, nn.Linear)
    return torch.func.functional_call(
        module, {"projection.weight": weight, "embedding.weight": embedding}, hidden
    )


def loss(hidden, weight, embedding):
    return aelfast.linear_cross_entropy(hidden, weight, torch.arange(len(hidden)), reduction="none")


def sampled(hidden, weight, embedding):
    return aelfast.linear_sample(hidden, weight, temperature=0.7, uniform=torch.zeros(len(hidden)))[0]


FORMS = {"embedding": aelfast.approximate_embedding, "loss": loss, "sample": sampled, "called": called}


@pytest.mark.parametrize(("rows", "width"), [(2, 200), (16, 200), (64, 768)])
@pytest.mark.parametrize("name", FORMS)
def test_no_path_rounds_the_logits(name, rows, width):
    inputs, function = offset_head(rows, width), FORMS[name]
    ours, exact = (with_gradients(function, inputs, dtype) for dtype in (torch.bfloat16, torch.float64))
    assert error(ours[0], exact[0]) < 0.004
    assert error(ours[1][:, 1:], exact[1][:, 1:]) < 0.008
    again = (
        second_order(function)(*(x.to(dtype).detach().requires_grad_() for x in inputs))
        for dtype in (torch.bfloat16, torch.float64)
    )
    assert error(*again) < 0.008
