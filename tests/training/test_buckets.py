"""Batches that keep their padding, as a CUDA graph takes them."""

import numpy as np
import pytest
import torch

from aelfast.decoding.rollouts import ended_by
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import END, PAD, UNK
from aelfast.training.buckets import bucketed, bucketed_beside
from aelfast.training.stages.base import Totals
from aelfast.training.stages.likelihood import drop_words
from tests.training.support import gradients, make_stage

# With these and `even_chances`, nothing in a stage is random.
QUIET = {"model.dropout": 0, "ael.noise_variance": 0, "matcher.word_dropout": 0}
STAGES = [
    ("seq2seq", "mle", {}),
    ("mixed-lm", "mle", {"mle.lm_weight": 0.5}),
    ("seq2seq", "language_model", {"stages": ["mle", "language_model"]}),
    ("gan-ael", "matcher", {}),
    ("gan-ael", "discriminator", {}),
    ("gan-ael", "ael", {}),
    ("gan-ael-paper", "ael", {"ael.stop_at_end": False, "ael.longest_rollout": 0.9}),
    ("adver-regs", "regs", {}),
    ("mixed", "regs", {"stages": ["mle", "discriminator", "regs"], "regs.beam_share": 0}),
]


@pytest.fixture
def even_chances(monkeypatch):
    """Padding changes how many numbers are drawn, so all are the same."""
    monkeypatch.setattr(torch, "rand", lambda *shape, **options: torch.ones(*shape, **options) * 0.6)


@pytest.mark.parametrize("rows", [[0, 12, 22, 30, 87], [86]], ids=len)
@pytest.mark.parametrize(("recipe", "name", "settings"), STAGES)
def test_padding_changes_no_loss_and_no_gradient(tmp_path, even_chances, recipe, name, settings, rows):
    stage = make_stage(tmp_path, recipe, name, QUIET | {"text.min_count": 9} | settings).stage
    for phase in stage.phases(4):
        plain, found = phase.pairs.batch(np.array(rows) % len(phase.pairs)), []
        padded = bucketed(plain)
        searched = phase.search and bucketed_beside(phase.search(plain.query), padded.reply)
        for batch, given in (plain, None), (padded, searched):
            stage.networks.zero_grad()
            losses = phase.loss(batch, Totals.of([batch])._replace(searched=given))
            losses["loss"].backward()
            found.append((losses, {key: each.to_dense() for key, each in gradients(stage.networks).items()}))
        assert phase.graph is not None and found[0][1]
        torch.testing.assert_close(*found)


def test_a_reply_ends_at_its_first_end_word_or_at_its_limit():
    ids = torch.tensor([[END, 5, END, 6], [5, 6, END, END], [5, 6, 7, END], [5, 6, 7, 8]])
    replies = ended_by(ids, torch.tensor([3, 3, 1, 3]))
    assert replies.ids.tolist() == [
        [END, PAD, PAD, PAD],
        [5, 6, END, PAD],
        [5, END, PAD, PAD],
        [5, 6, 7, END],
    ]
    assert replies.lengths.tolist() == [1, 3, 2, 4]


def test_dropping_words_leaves_the_added_open_words_in_the_padding(tmp_path):
    pairs = make_stage(tmp_path, "mixed", "mle", {"text.min_count": 99}).stage.pairs
    plain = pairs.batch(np.arange(20, 40)).query
    queries, real = drop_words(bucketed(Batch(plain, plain)).query, 0.5), len(plain.spellings.rows)
    under = queries.ids[queries.spellings.rows, queries.spellings.columns]
    assert queries.lengths.sum() < plain.lengths.sum() and 0 < real < len(under)
    assert (under[:real] == UNK).all() and (under[real:] == PAD).all()


def test_batches_of_real_lengths_take_few_shapes_and_little_padding():
    random, shapes, waste = np.random.default_rng(0), set(), []
    for _ in range(300):
        lengths = torch.from_numpy(random.gamma(3, 4, (2, 128)).clip(1, 51).astype(np.int64))
        batch = bucketed(Batch(*(Tokens(torch.full((128, int(own.max())), END), own) for own in lengths)))
        shapes.add(tuple(part.shape for side in batch for part in (side.ids, side.places)))
        waste.append(len(batch.reply.places) / int(lengths[1].sum()))
    assert len(shapes) < 40 and min(waste) >= 1 and np.mean(waste) < 1.06
