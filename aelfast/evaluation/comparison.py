"""Several runs on the same pairs, in the papers' tables."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch

from aelfast.bot import Bot
from aelfast.decoding import DecodeConfig
from aelfast.evaluation.runs import Pairs, baseline_replies, evaluate_all
from aelfast.evaluation.scores import LABELS, OVERLAP, SIMILARITY, Scores
from aelfast.evaluation.tables import Table, number


class Comparison:
    """The scores and replies of `bots`, of `others` that have already answered, and of the baselines."""

    def __init__(
        self,
        bots: Mapping[str, Bot],
        pairs: Pairs,
        vectors: str | os.PathLike[str] | None = None,
        encoder: str | None = None,
        others: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.bots, self.pairs = bots, pairs
        given = {**(others or {}), **baseline_replies(pairs)}
        self.scores, self.replies = evaluate_all(bots, pairs, vectors, encoder, given)

    def as_dict(self) -> dict[str, Any]:
        return {name: scores.as_dict() for name, scores in self.scores.items()}

    def heading(self) -> str:
        return f"Replies to {len(self.pairs):,} queries. ± gives the 95% interval."

    def tables(self) -> list[Table]:
        return [*score_tables(self.scores, self.novelty_notes()), self.runs_table()]

    def novelty_notes(self) -> list[str]:
        if len({frozenset(bot.codec.common_words) for bot in self.bots.values()}) == 1:
            return []
        first = next(iter(self.bots))
        return [f"The runs differ in their commonest training words; Novelty uses those of {first}."]

    def runs_table(self) -> Table:
        rows, notes = [], ["Perplexity is per unit, so it compares only runs with the same vocabulary."]
        decoders: dict[str, list[str]] = {}
        for name, bot in self.bots.items():
            rows.append({"Run": name} | _describe_run(self.scores[name]))
            decoders.setdefault(_describe_decoding(bot.decoding), []).append(name)
            if not bot.run.summary().finished:
                notes.append(f"{name} has not finished training.")
        notes += [f"The generators of {' and '.join(names)} have the same weights." for names in self.twins()]
        notes += [f"Decoding of {', '.join(names)}: {way}." for way, names in decoders.items()]
        cells = [list(row.values()) for row in rows]
        return Table("The runs (Kim et al. 2018, Table 2)", list(rows[0]), cells, notes)

    def twins(self) -> list[list[str]]:
        """The groups of runs whose generators are equal, as when a stage kept its first weights."""
        groups: dict[str, list[str]] = {}
        for name, bot in self.bots.items():
            first = next((other for other in groups if _same_generator(bot, self.bots[other])), name)
            groups.setdefault(first, []).append(name)
        return [names for names in groups.values() if len(names) > 1]


def _same_generator(first: Bot, second: Bot) -> bool:
    ours, theirs = (bot.networks.generator.state_dict() for bot in (first, second))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def score_tables(systems: Mapping[str, Scores], notes: Sequence[str]) -> list[Table]:
    """Those for which there are scores. The `notes` go under Xu et al.'s."""

    def table(title: str, columns: Mapping[str, str], notes: Sequence[str] = ()) -> Table:
        keys = [key for key in columns if any(key in scores.values for scores in systems.values())]
        rows = [[name, *map(scores.cell, keys)] for name, scores in systems.items()]
        return Table(title, ["System", *(columns[key] for key in keys)], rows, notes)

    diversity = {key: LABELS[key] for key in ("dist_1", "dist_2", "novelty", "length")}
    first = next(iter(systems.values()))
    tables = [
        table(
            "Relevance to the reference, and what can inflate it",
            {key: LABELS[key] for key in ("relevance", "echo", "repetition", "dist_2", "length")},
            first.encoder_notes(),
        ),
        table(
            "Relevance to the query, and diversity (Xu et al. 2017, Tables 1 and 2)",
            {f"{key}_query": label for key, label in SIMILARITY.items()} | diversity,
            [first.coverage_note(("references", "queries")), *notes],
        ),
        table("Word vectors against the reference", SIMILARITY | {"match": LABELS["match"]}),
        table("Overlap with the reference, all words (Kim et al. 2018, Tables 2 and 3)", OVERLAP),
        table(
            "Overlap with the reference, content words",
            {f"{key}_content": label for key, label in OVERLAP.items()},
        ),
    ]
    return [each for each in tables if len(each.header) > 1]


def _describe_run(scores: Scores) -> dict[str, str]:
    facts = scores.facts
    return {
        "Recipe": facts["recipe"],
        "Units": facts["units"],
        "Vocabulary": f"{facts['vocabulary_size']:,}",
        "Unknown words": number(facts["unknown_rate"], ".2%"),
        "Training time": str(timedelta(seconds=round(facts["training_seconds"]))),
        "Perplexity": scores.cell("perplexity"),
        "Empty replies": f"{scores.empty_replies:,}",
    }


def _describe_decoding(decoding: DecodeConfig) -> str:
    """The way of decoding, and whatever else differs from the defaults."""
    defaults = asdict(DecodeConfig())
    changed = {key: value for key, value in asdict(decoding).items() if value != defaults[key]}
    others = (f"{key} {value}" for key, value in changed.items() if key not in ("sample", "beam", "best_of"))
    search = f"best of {decoding.best_of}" if decoding.best_of else f"beam {decoding.beam}"
    return ", ".join(["sampling" if decoding.sample else search, *others])
