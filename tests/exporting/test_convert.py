import copy
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune, rnn

import aelfast
from aelfast import convert
from aelfast.ops.scan import fused_scan


class Orthogonal(nn.GRU):
    """A subclass with its own arguments, initialisation and attributes."""

    def __init__(self, width):
        super().__init__(width, width)
        self._layers = "mine"

    def reset_parameters(self):
        super().reset_parameters()
        nn.init.orthogonal_(self.weight_hh_l0)


class Residual(nn.GRU):
    def forward(self, x):
        return x + super().forward(x)[0], None


def hooked(gru):
    gru.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],))
    gru.register_forward_hook(lambda _, __, outputs: (outputs[0] + 1, outputs[1]))
    gru.weight_hh_l0.register_hook(lambda grad: 3 * grad)
    return gru


def tied(gru):
    gru.weight_ih_l0 = gru.weight_hh_l0
    return gru


GRUS = {
    "plain": lambda: nn.GRU(6, 6, 2, bias=False, batch_first=True, bidirectional=True),
    "hooked": lambda: hooked(nn.GRU(6, 6)),
    "tied": lambda: tied(nn.GRU(6, 6)),
    "pruned": lambda: prune.l1_unstructured(nn.GRU(6, 6), "weight_hh_l0", 0.5),
    "parametrized": lambda: parametrizations.weight_norm(nn.GRU(6, 6), "weight_hh_l0"),
    "subclass": lambda: Orthogonal(6),
    "parametrized subclass": lambda: parametrizations.weight_norm(Orthogonal(6), "weight_hh_l0"),
}
X = torch.randn(5, 4, 6, generator=torch.Generator().manual_seed(0))


def results(gru):
    outputs = gru(X)[0]
    return outputs, torch.autograd.grad(outputs.sin().sum(), list(gru.parameters()))


def is_fused(gru):
    with torch.profiler.profile() as profile:
        gru(X)
    return any(event.name == fused_scan.registered.name() for event in profile.events())


@pytest.mark.parametrize("kind", GRUS)
def test_a_converted_gru_is_the_same_module_on_our_kernel(kind):
    gru = GRUS[kind]()
    before, parameters, state, text = results(gru), list(gru.parameters()), gru.state_dict(), repr(gru)
    assert not is_fused(gru)
    assert convert(convert(gru)) is gru
    assert is_fused(gru) and isinstance(gru, aelfast.nn.GRU) and repr(gru) == text
    assert list(map(id, gru.parameters())) == list(map(id, parameters))
    torch.testing.assert_close(gru.state_dict(), state)
    torch.testing.assert_close(results(gru), before)

    other = GRUS[kind]()
    gru.load_state_dict(other.state_dict())
    torch.testing.assert_close(results(gru), results(other))


@pytest.mark.parametrize("kind", ["plain", "tied", "subclass", "parametrized", "parametrized subclass"])
def test_copies_stay_converted(kind):
    gru = convert(GRUS[kind]())
    # torch pickles no parametrized module.
    copies = [copy.deepcopy(gru)] + ([] if "parametrized" in kind else [pickle.loads(pickle.dumps(gru))])
    for other in copies:
        assert type(other) is type(gru) and is_fused(other)
        assert {*map(id, other.parameters())}.isdisjoint(map(id, gru.parameters()))
        torch.testing.assert_close(results(other), results(gru))


def test_a_parametrization_comes_off_and_an_earlier_copy_is_not_converted():
    gru = GRUS["parametrized subclass"]()
    earlier = copy.deepcopy(gru)
    parametrize.remove_parametrizations(convert(gru), "weight_hh_l0")
    assert isinstance(gru, Orthogonal) and gru._layers == "mine"
    assert is_fused(gru) and not is_fused(earlier)
    torch.testing.assert_close(gru(X), earlier(X))


def test_every_gru_of_a_model_and_nothing_else():
    shared = nn.GRU(6, 6)
    model = nn.ModuleDict({"a": shared, "b": nn.Sequential(shared, nn.LSTM(6, 6)), "c": Residual(6, 6)})
    with pytest.warns(UserWarning, match=r"^c \(Residual\) has a forward of its own"):
        assert convert(model.eval()) is model
    assert model["a"] is model["b"][0] is shared and type(shared) is aelfast.nn.GRU and not shared.training
    assert (type(model["b"][1]), type(model["c"])) == (nn.LSTM, Residual)
    with warnings.catch_warnings(action="error"):
        convert(model["b"])
    with pytest.raises(TypeError, match=r"nn\.Module, not OrderedDict"):
        convert(model.state_dict())


def test_code_that_initialises_by_isinstance_finds_our_gru():
    def initialise(module):
        if isinstance(module, nn.GRU):
            nn.init.xavier_uniform_(module.weight_hh_l0)

    def built(kind):
        torch.manual_seed(0)
        return nn.Sequential(kind(6, 6)).apply(initialise).state_dict()

    torch.testing.assert_close(built(aelfast.nn.GRU), built(nn.GRU), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["plain", "parametrized subclass"])
def test_a_converted_model_compiles_to_one_graph_and_torchs_gru_is_still_refused(kind):
    torch.compiler.reset()
    model = nn.Sequential(nn.Tanh(), GRUS[kind]())
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with pytest.raises(torch._dynamo.exc.Unsupported, match="GRU"):
        compiled(X)
    convert(model)
    torch.testing.assert_close(results(compiled), results(model))
    assert is_fused(compiled) and not torch._dynamo.config.allow_rnn


def test_compiled_code_gets_its_packed_sequence_back():
    def encode(x):
        packed = rnn.pack_padded_sequence(x, [2, 5, 3, 5], enforce_sorted=False)
        return rnn.pad_packed_sequence(gru(packed)[0])

    gru = nn.GRU(6, 6)
    expected = encode(X)
    convert(gru)
    torch.testing.assert_close(torch.compile(encode, backend="eager")(X), expected)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_holds_torchs_gru_for_any_length():
    gru = convert(nn.GRU(6, 6))
    traced = torch.jit.trace(gru, X[:3, :2])
    assert "aten::gru" in str(traced.graph)
    torch.testing.assert_close(traced(X), gru(X))


@pytest.mark.parametrize("first", ["aelfast.nn", "torch._dynamo"])
def test_it_compiles_whichever_is_imported_first(first):
    script = f"""
import sys, torch, {first}, aelfast.nn

assert ("torch._dynamo" in sys.modules) == {first == "torch._dynamo"}
torch.compile(aelfast.nn.GRU(2, 2), fullgraph=True, backend="eager")(torch.ones(3, 1, 2))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
