"""Every recipe's stages on fake CUDA tensors, with the host's waits counted. test_fake.py runs this file."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path
from pprint import pformat

import pytest
import torch

from aelfast.errors import UserError
from aelfast.models.config import ModelConfig
from aelfast.models.discriminator import Discriminator
from aelfast.models.matcher import Matcher
from aelfast.text.vocabulary import END, PAD
from aelfast.training import graphs
from aelfast.training import recipe as recipes
from aelfast.training.loop import Loop
from aelfast.training.stages import STAGES
from tests.gpu.fake import DEVICE, fake_gpu
from tests.gpu.processes import ROOT
from tests.helpers import SENTENCES, train_tiny

SETTINGS = {"machine.device": "auto", "machine.precision": "auto", "decoding.max_length": 4}


@cache
def all_recipes():
    """The configs of the package's recipes and the examples, by their paths."""
    files = [*Path(recipes.__file__).with_name("recipes").glob("*.toml"), *(ROOT / "examples").glob("*.toml")]
    configs = {str(path): recipes.resolve(str(path), {}) for path in sorted(files)}
    for stage in set(STAGES) - {stage for config in configs.values() for stage in config.stages}:
        for path, config in configs.items():  # No recipe has it, so it ends the first that allows that.
            with suppress(UserError):
                configs[path] = recipes.resolve(path, {"stages": [*config.stages, stage]})
                break
    return configs


def avoidable(waits):
    """A loop that runs until its replies end has to see each word, and what it makes is new to the host."""
    left = [
        frames for frames in waits if not any(re.search("^decoding/| soft_reply$", each) for each in frames)
    ]
    if len(left) < len(waits):
        left = [frames for frames in left if not any(each.endswith(" on_host") for each in frames)]
    return [", ".join(frames[-3:]) for frames in left]


@pytest.mark.parametrize("length", [3, 64])
def test_the_discriminator_ignores_the_padding_that_a_gpu_keeps(length):
    def judged(device):
        torch.manual_seed(0)
        judge = Discriminator(ModelConfig(embedding_size=5, filters=4, discriminator_length=length)).to(
            device
        )
        words, lengths = (
            torch.randn(4, 6, 5).to(device).requires_grad_(),
            torch.tensor([6, 1, 0, 3]).to(device),
        )
        features = judge.reply_features(words, lengths)
        found = features, judge.prefix_logits(features, words, lengths)
        return [
            each.cpu()
            for each in (*found, *torch.autograd.grad(found[1].sum(), [words, *judge.head.parameters()]))
        ]

    with fake_gpu():
        torch.testing.assert_close(judged(DEVICE), judged("cpu"))


def test_the_matcher_ignores_the_padding_that_a_gpu_spreads_out():
    def encoded(device):
        torch.manual_seed(0)
        matcher, ids = Matcher(9, 4).to(device), torch.tensor([[5, 5, END, PAD], [END, PAD, PAD, PAD]])
        vectors = matcher.encode_queries(ids.to(device))
        vectors[:, 0].sum().backward()
        return vectors.cpu(), matcher.queries.grad.cpu().to_dense()

    with fake_gpu():
        torch.testing.assert_close(encoded(DEVICE), encoded("cpu"))


def test_the_recipes_cover_every_stage():
    assert {stage for config in all_recipes().values() for stage in config.stages} == set(STAGES)


@pytest.mark.parametrize("module", [True, False], ids=["nvcc", "no nvcc"])
@pytest.mark.parametrize("recipe", all_recipes(), ids=lambda path: Path(path).stem)
def test_every_stage_trains_and_a_step_waits_once(tmp_path, monkeypatch, recipe, module):
    config, waits, step = all_recipes()[recipe], defaultdict(list), Loop.step
    flags, replayed = [], []
    if {"mimic", "lm_pretraining"} & set(config.stages):
        (tmp_path / "text.txt").write_text("\n".join(SENTENCES))
        flags = ["--text", tmp_path / "text.txt"]

    def counted(loop):
        gpu.waits.clear()
        step(loop)
        waits[loop.stage.name] = gpu.waits[:]  # The last step's. A first may set things up.

    def replay(self, name, work, inputs):
        """Runs what a graph would hold."""
        arguments = [each.within(each.block.to(DEVICE, non_blocking=True)) for each in inputs]
        waited, uploads = len(gpu.waits), gpu.uploads
        result = work(*arguments)
        assert not module or (gpu.waits[waited:], gpu.uploads) == ([], uploads)
        replayed.append(name)
        return result

    monkeypatch.setattr(Loop, "step", counted)
    monkeypatch.setattr(graphs.Graphs, "__init__", lambda *_: None)
    monkeypatch.setattr(graphs.Graphs, "run", replay)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    with fake_gpu(module=module) as gpu:
        train_tiny(tmp_path, recipe, *flags, steps=2, settings=SETTINGS | {"stages": list(config.stages)})
    assert replayed
    assert list(waits) == list(config.stages) and gpu.launches["forward_sweep"]
    assert ("scan_backward" in gpu.launches) == module
    if module:
        found = {name: avoidable(each) for name, each in waits.items()}
        if extra := {name: Counter(each) for name, each in found.items() if len(each) > 1}:
            pytest.fail(pformat(extra, width=120), pytrace=False)
