"""The searches that stay on the device, against the oracle and against the host's searches on a CPU."""

import copy
import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from aelfast.decoding import DecodeConfig, Decoder, decode
from aelfast.decoding.gpu import loop, replay
from aelfast.decoding.gpu.beam import WIDEST
from aelfast.decoding.rollouts import complete_prefixes
from aelfast.errors import UserError
from aelfast.text.batches import Batch
from aelfast.text.vocabulary import END
from tests.decoding.oracle import next_scores
from tests.decoding.test_beam import assert_same, plain_beam
from tests.decoding.test_sampling import V, assert_follows, distribution, on_policy, without_ends
from tests.models import plain


class Searches:
    """Makes models whose searches stay on the device, and counts their steps."""

    def __init__(self, device, patch):
        self.device, self.counts, self.moved = device, Counter(), weakref.WeakSet()
        capture = replay.run_and_capture if device.type == "cuda" else lambda step, _: step() or step
        patch.setattr(loop, "FEWEST_ROWS", 2)
        if device.type == "cpu":  # Only the beam's own kernel is interpreted.
            patch.setenv("AELFAST_BACKEND", "reference")
            patch.setattr(loop, "takes", lambda tables: tables.models[0] in self.moved)
            patch.setattr(replay, "fetch", lambda tensor: tensor.clone().numpy)

        def counted(step, device):
            again = capture(step, device)
            assert again
            self.counts["captured"] += 1
            return lambda: self.counts.update(["replayed"]) or again()

        patch.setattr(replay, "run_and_capture", counted)

    def move(self, models):
        models = copy.deepcopy(models).to(self.device)
        self.moved.add(models.generator)
        return models

    def decode(self, models, queries, config):
        queries = queries.to(self.device) if models.generator in self.moved else queries
        return decode(models.generator, queries, config, models.language_model, models.matcher)

    def assert_as_on_the_host(self, models, moved, queries, config):
        found, expected = (self.decode(each, queries, config) for each in (moved, models))
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)


@pytest.fixture
def searches(device, monkeypatch):
    return Searches(device, monkeypatch)


def networks(kind, seed=0, words=plain.V):
    models = plain.networks(kind, seed, words, language_model=True, matcher=True, matcher_size=6)
    models.generator.projection.bias.data[END] += 1.5  # Replies then end at many lengths.
    return models


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gru", {"beam": 3}),
        ("gru", {"beam": 1, "length_bonus": 2.0, "min_length": 2}),
        ("gru", {"beam": 2, "n_best": 3, "length_penalty": 0.7, "min_length": 0}),
        ("gru", {"beam": 9, "max_length": 2}),
        ("gru", {"beam": 2, "no_repeat_ngram": 1, "min_length": 6}),
        ("attention", {"beam": 2, "mmi_weight": 1.5, "mmi_words": 2, "length_bonus": -0.5}),
        ("mixed", {"beam": 2, "no_repeat_ngram": 2, "length_bonus": 2.0}),
    ],
    ids=str,
)
def test_a_batch_gets_the_replies_of_a_textbook_beam(searches, kind, settings):
    models, config = networks(kind), DecodeConfig(**{"max_length": 6, **settings})
    moved = searches.move(models)
    # The second batch finds what the first has left.
    for lengths in ([3, 7, 1, 4], [5, 2, 3]):
        queries = plain.tokens(lengths, len(lengths), kind == "mixed")
        for row, found in enumerate(searches.decode(moved, queries, config)):
            scores = next_scores(models, queries, row, config)
            assert_same(found, plain_beam(scores, config, models.generator.openers))
    assert searches.counts["replayed"]


@pytest.mark.parametrize("kind", plain.KINDS)
@pytest.mark.parametrize(
    "settings",
    [
        {"sample": True, "n_best": 2, "noise_variance": 0.5},
        {"sample": True, "n_best": 5, "temperature": 2.0, "min_length": 3, "no_repeat_ngram": 1},
        {"sample": True, "n_best": 3, "top_k": 4, "top_p": 0.9, "no_repeat_ngram": 2, "min_length": 0},
        {"sample": True, "n_best": 3, "top_p": 0.8, "no_repeat_ngram": 1, "mmi_weight": 0.5, "mmi_words": 2},
        {"best_of": 16, "n_best": 4, "best_of_temperature": 1.5, "guidance": 3.0},
    ],
    ids=str,
)
def test_samples_are_the_hosts(searches, kind, settings):
    models, config = networks(kind), DecodeConfig(max_length=8, **settings)
    moved = searches.move(models)
    for lengths in ([3, 7, 1, 4], [5, 2, 3]):
        searches.assert_as_on_the_host(models, moved, plain.tokens(lengths, 1, kind == "mixed"), config)
    assert searches.counts["replayed"]


def test_noise_and_picks_are_the_hosts(searches):
    models, queries = networks("gru"), plain.tokens([3, 5, 2])
    config = DecodeConfig(beam=2, n_best=2, weighted=True, noise_variance=1.0, min_length=9, max_length=11)
    ours, theirs = (
        Decoder(each.generator).reply(queries.to(device), config, np.random.default_rng(1))
        for each, device in ((searches.move(models), searches.device), (models, torch.device("cpu")))
    )
    assert_same(ours, theirs)
    assert searches.counts["replayed"]


@pytest.mark.parametrize("kind", ["gru", "mixed"])
def test_completions_follow_the_model_from_each_prefix(searches, kind):
    models, config = plain.networks(kind, 1, V, language_model=True), DecodeConfig(max_length=4)
    batch = Batch(plain.tokens([4, 2], 1, kind == "mixed", V), plain.tokens([2, 3], 2, vocabulary=V))
    generator = searches.move(models).generator
    completions = complete_prefixes(generator, generator.frozen_output(), batch.to(searches.device), 800, 4)
    replies = without_ends(completions.replies.to(torch.device("cpu")))
    assert replies[800:1600] == [batch.reply.ids[0, :1].tolist()] * 800
    scores, prefix = next_scores(models, batch.query, 1, config), (int(batch.reply.ids[1, 0]),)
    assert_follows(replies[1600:2400], distribution(scores, on_policy, config, prefix))
    assert searches.counts["replayed"]


@pytest.mark.parametrize("settings", [{"beam": 2}, {"sample": True, "mmi_weight": 0.5}], ids=str)
def test_weights_that_change_break_or_move_are_seen(searches, settings):
    config, queries = DecodeConfig(max_length=4, min_length=2, **settings), plain.tokens([3, 5])
    moved = searches.move(networks("attention"))
    searches.decode(moved, queries, config)
    for weight in moved.parameters():
        weight.data.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        searches.decode(moved, queries, config)
    changed = networks("attention", 1)
    moved.load_state_dict(changed.state_dict())
    searches.assert_as_on_the_host(changed, moved, queries, config)
    changed = networks("attention", 2)
    for ours, theirs in zip(moved.parameters(), changed.parameters(), strict=True):
        ours.data = theirs.data.to(searches.device, copy=True)
    searches.assert_as_on_the_host(changed, moved, queries, config)


def test_another_seed_or_decoder_needs_no_new_graph(searches, monkeypatch):
    monkeypatch.setattr(loop, "FEWEST_ROWS", 64)
    moved, queries = searches.move(networks("gru")), plain.tokens([3, 5])
    for seed in range(3):
        searches.decode(moved, queries, DecodeConfig(sample=True, seed=seed, max_length=4))
    assert searches.counts["captured"] == 2  # The encoder, and a step.


def test_old_loops_go(searches, monkeypatch):
    monkeypatch.setattr(loop, "MOST_LOOPS", 2)
    moved, queries = searches.move(networks("gru")), plain.tokens([3])
    for longest in range(1, 5):
        searches.decode(moved, queries, DecodeConfig(sample=True, max_length=longest))
    assert [each.config.max_length for each in loop._LOOPS[moved.generator].values()] == [3, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [50, WIDEST, WIDEST + 1])
def test_wide_beams_are_the_hosts(monkeypatch, width):
    searches, models = Searches(torch.device("cuda"), monkeypatch), networks("gru", words=300)
    config = DecodeConfig(beam=width, n_best=3, min_length=2, max_length=4)
    searches.assert_as_on_the_host(models, searches.move(models), plain.tokens([3, 5]), config)
    assert bool(searches.counts["replayed"]) == (width <= WIDEST)


@pytest.mark.gpu
def test_memory_is_bounded_and_goes_with_the_model():
    models, queries = networks("gru", words=20_000), plain.tokens([3] * 40).to(torch.device("cuda"))

    def search(generator, bonuses):
        for bonus in bonuses:
            decode(generator, queries, DecodeConfig(max_length=3, length_bonus=bonus / 100))
        return torch.cuda.memory_reserved()

    generator = models.generator.cuda()
    full = search(generator, range(2 * loop.MOST_LOOPS))
    assert search(generator, range(30, 30 + 2 * loop.MOST_LOOPS)) <= full + (4 << 20)
    # The graphs that are left need nothing that those which went have freed.
    torch.cuda.empty_cache()
    search(generator, range(30 + loop.MOST_LOOPS, 30 + 2 * loop.MOST_LOOPS))
    kept = [weakref.ref(each) for each in loop._LOOPS[generator].values()]
    del models, generator
    gc.collect()
    assert kept and not any(each() for each in kept)


@pytest.mark.gpu
def test_threads_share_a_decoder_and_other_graphs_can_follow():
    device, config = torch.device("cuda"), DecodeConfig(max_length=6)
    decoder = Decoder(networks("attention").generator.to(device))
    batches = [plain.tokens([3, 5, 2], seed).to(device) for seed in range(8)]
    search = partial(decoder.n_best, config=config, random=np.random.default_rng(0))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(search, batches)) == list(map(search, batches))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        drawn = torch.rand(4, device=device)
    graph.replay()
    assert drawn.all()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:a step could not")
def test_a_step_that_waits_for_the_device_runs_plainly():
    generator, queries, config = networks("gru").generator, plain.tokens([3, 5]), DecodeConfig(max_length=4)
    expected, generator = decode(generator, queries, config), generator.cuda()
    hook = generator.embedding.register_forward_hook(lambda *_: torch.ones(1, device="cuda").item() and None)
    with hook, pytest.warns(UserWarning, match="decoding is slower"):
        assert_same(decode(generator, queries.to("cuda"), config)[0], expected[0])
    # Later captures work.
    assert_same(decode(copy.deepcopy(generator), queries.to("cuda"), config)[0], expected[0])
