"""Scoring trained runs on held-out pairs."""

import os
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from aelfast.bot import Bot, load
from aelfast.errors import UserError
from aelfast.evaluation.encoder import load_encoder
from aelfast.evaluation.intervals import Score, ratio
from aelfast.evaluation.scores import Scores, score_systems
from aelfast.text.analysers import analyse
from aelfast.text.vocabulary import UNK

T = TypeVar("T")
Pairs = Sequence[tuple[str, str]]

REFERENCE, RANDOM, ECHO = BASELINES = ("human reference", "random reply", "echo of the query")
RETRIEVAL = "TF-IDF retrieval"


def load_named(paths: Sequence[str], device: str | None, decoding: Mapping[str, Any]) -> dict[str, Bot]:
    """Runs in one language, by their folders' names or, where those clash, by their paths."""
    folders = [Path(path).absolute() for path in paths]
    uses = Counter([*(folder.name for folder in folders), *BASELINES, RETRIEVAL, ".."])
    bots: dict[str, Bot] = {}
    for path, folder in zip(paths, folders, strict=True):
        name = folder.name if uses[folder.name] == 1 else f"{Path(path)}{os.sep}"
        if name in bots:
            raise UserError(f"the run {path} is given twice")
        bots[name] = load(path, device, **decoding)
    languages = {bot.config.text.language: name for name, bot in bots.items()}
    if len(languages) > 1:
        found = ", ".join(f"{name} is {language}" for language, name in languages.items())
        raise UserError(f"runs in different languages do not compare: {found}")
    return bots


def choose(items: Iterable[T], limit: int | None) -> list[T]:
    """All `items` or, given a `limit`, that many at random: always the same, and a prefix of any more."""
    chosen = list(items)
    if limit is None:
        return chosen
    if limit < 1:
        raise UserError(f"--limit must be at least 1, not {limit}")
    random.Random(0).shuffle(chosen)
    return chosen[:limit]


def check_scorable(
    pairs: Pairs, language: str, vectors: str | os.PathLike[str] | None, encoder: str | None
) -> None:
    """An overlong text or a mistyped name should not cost a whole decoding."""
    score_systems(
        {}, [reference for _, reference in pairs], queries=[query for query, _ in pairs], language=language
    )
    if vectors is not None:
        Path(vectors).open("rb").close()
    if encoder is not None:
        load_encoder(encoder)


def evaluate(
    bot: Bot, pairs: Pairs, vectors: str | os.PathLike[str] | None = None, encoder: str | None = None
) -> Scores:
    """The scores of `bot`'s replies to the queries of (query, reference) `pairs`, and its perplexity."""
    return evaluate_all({"replies": bot}, pairs, vectors, encoder, {})[0]["replies"]


def evaluate_all(
    bots: Mapping[str, Bot],
    pairs: Pairs,
    vectors: str | os.PathLike[str] | None,
    encoder: str | None,
    baselines: Mapping[str, Sequence[str]],
) -> tuple[dict[str, Scores], dict[str, Sequence[str]]]:
    """Each system's scores and its replies. The first bot's training words define Novelty for all."""
    queries, references = [query for query, _ in pairs], [reference for _, reference in pairs]
    first = next(iter(bots.values()))
    language, common = first.config.text.language, first.codec.common_words
    check_scorable(pairs, language, vectors, encoder)
    replies = {
        name: list(tqdm(bot.stream(queries), "Answering", len(queries), leave=False, disable=None))
        for name, bot in bots.items()
    }
    systems = {**replies, **baselines}
    scores = score_systems(
        systems,
        references,
        queries=queries,
        language=language,
        vectors=vectors,
        encoder=encoder,
        common_words=common,
    )
    words = Counter(word for words in analyse(references, language) for word in words)
    for name, bot in bots.items():
        scores[name].values["perplexity"] = _perplexity(bot, pairs)
        unknown = [count * (UNK in bot.codec.vocabulary.encode(word)) for word, count in words.items()]
        scores[name].facts = {
            "recipe": bot.config.name,
            "units": bot.config.text.units,
            "vocabulary_size": len(bot.codec),
            "unknown_rate": ratio(unknown, list(words.values())).value,
            "training_seconds": bot.run.summary().seconds,
            "finished": bot.run.summary().finished,
            "decoding": asdict(bot.decoding),
        }
    return scores, systems


def baseline_replies(pairs: Pairs) -> dict[str, Sequence[str]]:
    """What a person, chance and a parrot would answer. The random reply is never a pair's own."""
    order = choose(range(len(pairs)), len(pairs))
    lender = dict(zip(order, order[1:] + order[:1], strict=True))
    return {
        REFERENCE: [reference for _, reference in pairs],
        RANDOM: [pairs[lender[row]][1] for row in range(len(pairs))],
        ECHO: [query for query, _ in pairs],
    }


def _perplexity(bot: Bot, pairs: Pairs) -> Score:
    loss = ratio(*bot.losses(pairs))
    with np.errstate(over="ignore", invalid="ignore"):
        value = np.exp(loss.value)
        return Score(float(value), float(value * loss.margin))
