"""Mixed units' reason for being: after mimicking, a name that training never showed comes out whole."""

import random

import torch

from aelfast.decoding import DecodeConfig, decode
from aelfast.models import ModelConfig, build
from aelfast.text.batches import Batch
from aelfast.text.codec import Codec
from aelfast.text.config import TextConfig

FRAMES = ["i met {} today", "where is {}?", "we like {}", "ask {} about it"]


def copied_share(units):
    chance = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdkmnr" for vowel in "aiou"]
    names = sorted({"".join(chance.choices(syllables, k=chance.randint(2, 3))).title() for _ in range(900)})
    chance.shuffle(names)
    sentences = [chance.choice(FRAMES).format(name) for name in names]
    unseen, seen = sentences[:50], sentences[50:]

    torch.manual_seed(0)
    codec = Codec.from_texts(seen, TextConfig(units=units))
    networks = build(ModelConfig("attention", embedding_size=50, hidden_size=32), codec)
    networks.initialise(torch.ones(len(codec)), codec)
    optimiser = torch.optim.Adam(networks.parameters(), 4e-3, fused=True)
    for _ in range(200):
        texts = chance.sample(seen, 16)
        loss, count = networks.generator.loss(Batch(codec.encode_queries(texts), codec.encode_replies(texts)))
        optimiser.zero_grad()
        (loss / count).backward()
        optimiser.step()
    found = decode(networks.generator.eval(), codec.encode_queries(unseen), DecodeConfig(max_length=12))
    return (
        sum(codec.decode(best.ids) == text.lower() for (best,), text in zip(found, unseen, strict=True)) / 50
    )


def test_mixed_units_copy_unseen_names_and_words_cannot():
    assert copied_share("mixed") >= 0.8
    assert copied_share("word") == 0
