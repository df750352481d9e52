"""All the networks of a run, and their first weights."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from aelfast.errors import UserError
from aelfast.models.attention import AttentionSeq2Seq
from aelfast.models.config import ModelConfig
from aelfast.models.discriminator import Baseline, Discriminator
from aelfast.models.generator import EMBEDDING_STD, Generator
from aelfast.models.matcher import Matcher
from aelfast.models.seq2seq import LanguageModel, Seq2Seq
from aelfast.terminal import say
from aelfast.text.codec import Codec
from aelfast.text.vectors import read_vectors


class Networks(nn.Module):
    """The generator and whichever others the config asks for; the rest are None."""

    def __init__(self, config: ModelConfig, vocabulary_size: int, openers: Sequence[int] = ()) -> None:
        super().__init__()
        self.config = config
        self.generator: Generator
        if config.architecture == "attention":
            self.generator = AttentionSeq2Seq(config, vocabulary_size, openers)
        elif openers:
            raise UserError('mixed units need the syllable CNN of model.architecture = "attention"')
        else:
            self.generator = Seq2Seq(config, vocabulary_size)
        self.discriminator = Discriminator(config) if config.discriminator else None
        self.language_model = LanguageModel(config, vocabulary_size) if config.language_model else None
        feature_size = self.generator.projection.weight.shape[1]
        self.baseline = Baseline(feature_size, config.head_size) if config.baseline else None
        self.matcher = Matcher(vocabulary_size, config.matcher_size) if config.matcher else None

    @torch.no_grad()
    def initialise(self, counts: Tensor, codec: Codec) -> None:
        """Give new networks the starting weights that depend on the data, whose units have `counts` (V,)."""
        models = [model for model in (self.generator, self.language_model) if model is not None]
        for model in models:
            set_bias(model, counts)
        if isinstance(self.generator, AttentionSeq2Seq):
            self.generator.start_spelling(codec.syllable_ids)
        if self.config.vectors:
            ids, vectors = _word_vectors(self.config, codec)
            for model in models:
                model.embedding.weight[ids] = vectors.to(model.embedding.weight)


@torch.no_grad()
def set_bias(model: Generator, counts: Tensor) -> None:
    """Put the softmax at the frequencies `counts` (V,).

    Adam moves a bias by about its rate a step, so it would take thousands of steps to learn them.
    """
    smoothed = counts.double() + 0.1
    model.projection.bias.copy_((smoothed / smoothed.sum()).log())


def _word_vectors(config: ModelConfig, codec: Codec) -> tuple[list[int], Tensor]:
    """The ids that the config's file has vectors for, and those, at the scale of the other embeddings."""
    found = read_vectors(config.vectors, {word for word in codec.words_by_id if word})
    ids = [id_ for id_, word in enumerate(codec.words_by_id) if word in found]
    if not ids:
        raise UserError(f"{config.vectors} has a vector for none of the vocabulary's words")
    vectors = torch.from_numpy(np.stack([found[codec.words_by_id[id_]] for id_ in ids]))
    if vectors.shape[1] != config.embedding_size:
        raise UserError(
            f"{config.vectors} has vectors of width {vectors.shape[1]}, and model.embedding_size is "
            f"{config.embedding_size}; use --set model.embedding_size={vectors.shape[1]}"
        )
    say(f"Embeddings: {len(ids):,} of {len(codec):,} start from {config.vectors}")
    return ids, vectors * (EMBEDDING_STD / vectors.square().mean().sqrt().clamp(min=1e-12))


def build(config: ModelConfig, codec: Codec) -> Networks:
    """New networks for `codec`'s vocabulary, drawn from torch's seed."""
    return Networks(config, len(codec), codec.opener_ids)
