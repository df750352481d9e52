from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from aelfast.decoding import DecodeConfig, decode
from aelfast.text.vocabulary import END, GO, SPECIALS
from tests.decoding.test_sampling import V, assert_follows
from tests.models import plain


@pytest.mark.parametrize("kind", plain.KINDS)
@pytest.mark.parametrize("beam", [1, 4])
@torch.no_grad()
def test_a_beam_scores_its_replies_under_one_draw_of_noise_that_the_state_never_gets(kind, beam):
    model, queries = plain.networks(kind).generator, plain.tokens([3, 6, 2], mixed=kind == "mixed")
    config = DecodeConfig(beam=beam, n_best=beam, min_length=2, max_length=5, noise_variance=0.5, seed=7)
    found = decode(model, queries, config)
    assert found != decode(model, queries, replace(config, seed=8))
    for row, stream in enumerate(np.random.default_rng(7).spawn(3)):
        noise = torch.from_numpy(stream.normal(0, 0.5**0.5, (6, model.projection.weight.shape[1]))).float()
        oracle = plain.Plain(model, queries, row)
        for ids, score in found[row]:
            state, total = oracle.first, 0.0
            for previous, word, z in zip([GO, *ids], [*ids, END], noise, strict=False):
                features, state = oracle.step(model.embedding.weight[previous], state)
                total += oracle.logits(features + z).log_softmax(0)[word].item()
            assert score == pytest.approx(total, abs=1e-4)


@torch.no_grad()
def test_each_sample_has_noise_of_its_own():
    model, queries = plain.networks("gru", 1, V).generator, plain.tokens([2], vocabulary=V)
    oracle = plain.Plain(model, queries, 0)
    features = oracle.step(model.embedding.weight[GO], oracle.first)[0]
    noisy = features + 2 * torch.randn(100_000, len(features), generator=torch.Generator().manual_seed(0))
    counts = Counter((model.projection(noisy)[:, SPECIALS:].argmax(1) + SPECIALS).tolist())
    config = DecodeConfig(sample=True, top_k=1, n_best=1000, max_length=1, noise_variance=4.0)
    samples = [reply.ids for reply in decode(model, queries, config)[0]]
    assert_follows(samples, {(word,): count / len(noisy) for word, count in counts.items()})
