"""One entry to every way of decoding, for every model."""

import math
from bisect import bisect
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch

from aelfast.decoding.beam import beam_search
from aelfast.decoding.config import DecodeConfig
from aelfast.decoding.reranking import Reranker
from aelfast.decoding.rules import Hypothesis
from aelfast.decoding.sampling import sample
from aelfast.decoding.scorer import Tables
from aelfast.errors import UserError
from aelfast.models.generator import Generator
from aelfast.models.matcher import Matcher
from aelfast.nn.projection import FrozenProjection
from aelfast.text.batches import Tokens


class Decoder:
    """Decodes with models whose weights no longer change: their output layers are frozen in `dtype` once.

    `dtype` defaults to autocast's, or to the models' own; `tolerance` is as in `PackedTables`. Each query
    takes the next child of `random`, so a stream of queries gets the same replies however it is batched.
    """

    def __init__(
        self,
        generator: Generator,
        language_model: Generator | None = None,
        dtype: torch.dtype | None = None,
        matcher: Matcher | None = None,
        tolerance: float | None = None,
    ) -> None:
        self.matcher, self.tolerance = matcher, tolerance
        models = [generator] if language_model is None else [generator, language_model]
        self.device_type = generator.projection.weight.device.type
        self.tables = Tables(models, [model.frozen_output(dtype, tolerance) for model in models])

    @property
    def output(self) -> FrozenProjection:
        """The generator's output layer."""
        return self.tables.outputs[0]

    @cached_property
    def _reranker(self) -> Reranker:
        if self.matcher is None:
            raise UserError("decoding.best_of needs a matcher, which gan-ael trains")
        return Reranker(self.tables, self.matcher, self.tolerance)

    def n_best(
        self, queries: Tokens, config: DecodeConfig, random: np.random.Generator
    ) -> list[list[Hypothesis]]:
        """For each query, the `config.n_best` best replies, best first, or as many samples."""
        # Making the streams can take longer than a GPU's whole search.
        draws = config.sample or config.noise_variance
        return self._search(queries, config, random.spawn(len(queries.ids) if draws else 0))

    def reply(self, queries: Tokens, config: DecodeConfig, random: np.random.Generator) -> list[Hypothesis]:
        """For each query, one sample, or one of the `config.n_best` best replies at random."""
        if config.sample or config.n_best == 1:
            single = config if config.n_best == 1 else replace(config, n_best=1)
            return [found[0] for found in self.n_best(queries, single, random)]
        streams = random.spawn(len(queries.ids))
        # Drawn first, since a search may read ahead in a stream.
        uniforms = [stream.random() for stream in streams]
        lists = self._search(queries, config, streams)
        return [
            _pick(found, config.weighted, uniform) for found, uniform in zip(lists, uniforms, strict=True)
        ]

    def _search(
        self, queries: Tokens, config: DecodeConfig, streams: list[np.random.Generator]
    ) -> list[list[Hypothesis]]:
        if config.mmi_weight and len(self.tables.models) == 1:
            raise UserError("decoding.mmi_weight needs a language model of replies, which mmi-anti trains")
        if not len(queries.ids):
            return []
        # The recurrences are a small part of the work, so they keep the models' own precision.
        with torch.inference_mode(), torch.autocast(self.device_type, enabled=False):
            if config.sample:
                found = sample(self.tables, queries, config, streams)
            elif config.best_of:
                found = self._reranker.n_best(queries, config)
            else:
                found = beam_search(self.tables, queries, config, streams)
        if not all(found):
            raise UserError(
                "the model has no reply within decoding.min_length and decoding.no_repeat_ngram, "
                "or its weights are not finite"
            )
        return found


def _pick(found: list[Hypothesis], weighted: bool, uniform: float) -> Hypothesis:
    odds = list(accumulate(math.exp(reply.score - found[0].score) if weighted else 1.0 for reply in found))
    return found[bisect(odds, uniform * odds[-1], hi=len(odds) - 1)]


def decode(
    generator: Generator,
    queries: Tokens,
    config: DecodeConfig,
    language_model: Generator | None = None,
    matcher: Matcher | None = None,
) -> list[list[Hypothesis]]:
    """`Decoder.n_best` on the present weights of models in eval mode, seeded by `config.seed`."""
    decoder = Decoder(generator, language_model, matcher=matcher)
    return decoder.n_best(queries, config, np.random.default_rng(config.seed))
