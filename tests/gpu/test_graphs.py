"""Training steps that are replayed as CUDA graphs."""

import pytest
import torch

from aelfast import kernels
from aelfast.cli import main
from aelfast.training import graphs
from aelfast.training.optimizer import Optimizer
from tests.helpers import train_arguments
from tests.training.support import EVERY_STEP, changed, interrupted, make_stage, records
from tests.training.test_buckets import QUIET, STAGES, even_chances  # noqa: F401

pytestmark = pytest.mark.gpu

ON_GPU = {"machine.device": "auto"}
RANDOM = {"model.dropout": 0.3, "mle.query_dropout": 0.2, "machine.precision": "auto"}


def trained(stepper, steps=12):
    stepper.stage.networks.train(stepper.stage.dropout)
    results = [stepper.step(step, 1 - step / steps) for step in range(steps)]
    assert all(result.finite for result in results)
    return [(result.values, result.tokens) for result in results], stepper.stage.networks.state_dict()


@pytest.mark.parametrize(("recipe", "name", "settings"), STAGES)
@pytest.mark.usefixtures("even_chances")
def test_replayed_steps_are_the_plain_ones(tmp_path, recipe, name, settings):
    # Adam would make a whole step of a gradient that is only rounding.
    settings = ON_GPU | QUIET | settings | {f"{name}.optimizer": "sgd", f"{name}.learning_rate": 0.01}
    replayed, plain = (
        make_stage(tmp_path, recipe, name, settings | {"machine.cuda_graphs": on}) for on in (True, False)
    )
    torch.testing.assert_close(trained(replayed), trained(plain), rtol=1e-3, atol=1e-4)
    assert replayed.graphs.captured and plain.graphs is None


@pytest.mark.parametrize(("recipe", "name"), [("seq2seq", "mle"), ("mixed", "mle"), ("gan-ael", "ael")])
def test_a_replay_has_the_bits_and_the_random_numbers_of_a_first_run(tmp_path, monkeypatch, recipe, name):
    found = []
    for most in 0, 2:
        monkeypatch.setattr(graphs, "MOST_GRAPHS", most)
        stepper = make_stage(tmp_path, recipe, name, ON_GPU | RANDOM)
        found.append(trained(stepper))
        assert bool(most) <= len(stepper.graphs.captured) <= most
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_first_run_chooses_the_kernels_that_its_graph_will():
    rows, chosen = torch.zeros(4096, 300, dtype=torch.bfloat16, device="cuda"), []

    def work(given):
        chosen.append(kernels.pads_linear(rows, 600))
        return given[0] + 1

    replayed = graphs.Graphs(rows.device, lambda: None)
    found = [replayed.run("sum", work, [graphs.Inputs((torch.tensor([n]),))]).item() for n in range(3)]
    assert found == [1, 2, 3] and chosen == [True, True] and not kernels.pads_linear(rows, 600)


def test_dropout_is_fresh_at_each_step_and_follows_its_number(tmp_path):
    stepper = make_stage(tmp_path, "seq2seq", "mle", ON_GPU | RANDOM)
    stepper.stage.pairs.indices = lambda *_: range(8)
    losses = [stepper.step(step, 0.0).values["loss"] for step in (0, 1, 2, 3, 0, 2)]
    assert len(stepper.graphs.captured) == 1 and len(set(losses)) == 4 and losses[4:] == losses[:4:2]


def test_a_replay_skips_a_step_that_is_not_finite(tmp_path):
    stepper = make_stage(tmp_path, "seq2seq", "mle", ON_GPU)
    _, weights = trained(stepper, 3)
    state = weights | stepper.optimizers["model"].state()
    bias = weights["generator.projection.bias"]
    sound, bias[5] = bias.clone(), torch.nan
    before = {name: value.clone() for name, value in state.items()}
    assert stepper.graphs.captured and not stepper.step(3, 1.0).finite
    torch.testing.assert_close(state, before, rtol=0, atol=0, equal_nan=True)
    bias.copy_(sound)
    assert stepper.step(4, 1.0).finite and not torch.equal(bias, sound)


@pytest.mark.parametrize("waits", [True, False], ids=["refused by CUDA", "out of memory"])
def test_a_failed_capture_changes_no_bit(tmp_path, monkeypatch, waits):
    expected, step = trained(make_stage(tmp_path, "seq2seq", "mle", ON_GPU | RANDOM)), Optimizer.step

    def failing(self, norm, *args, **options):
        if torch.cuda.is_current_stream_capturing():
            _ = float(norm) if waits else norm.new_empty(1 << 40)
        step(self, norm, *args, **options)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="could not be made a CUDA graph"):
        patch.setattr(Optimizer, "step", failing)
        stepper = make_stage(tmp_path, "seq2seq", "mle", ON_GPU | RANDOM)
        torch.testing.assert_close(trained(stepper), expected, rtol=0, atol=0)
    assert not stepper.graphs.captured
    torch.cuda.empty_cache()
    stepper = make_stage(tmp_path, "seq2seq", "mle", ON_GPU | RANDOM)
    torch.testing.assert_close(trained(stepper), expected, rtol=0, atol=0)
    assert stepper.graphs.captured


@pytest.mark.parametrize(("recipe", "name"), [("mixed-lm", "mle"), ("gan-ael", "ael")])
def test_a_resumed_run_has_the_same_bits(tmp_path, recipe, name):
    settings = ON_GPU | RANDOM | EVERY_STEP | {f"{name}.validate_every": 4}
    whole, resumed = (train_arguments(tmp_path, recipe, steps=12, settings=settings, out=out) for out in "ab")
    assert main(whole) == 0
    interrupted(resumed, name, 7)
    assert main(resumed) == 0
    assert not changed(tmp_path / "a", tmp_path / "b") and records(tmp_path / "a") == records(tmp_path / "b")
