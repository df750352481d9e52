"""Trains a study's systems for each seed, and scores them on the same test pairs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from aelfast.bot import Bot, load
from aelfast.errors import UserError
from aelfast.evaluation import metrics
from aelfast.evaluation.comparison import Comparison
from aelfast.evaluation.report import write_report
from aelfast.evaluation.retrieval import retrieve
from aelfast.evaluation.runs import RETRIEVAL, check_scorable, choose
from aelfast.experiments.results import Results
from aelfast.experiments.studies import Study
from aelfast.terminal import say
from aelfast.text.readers import read_pairs
from aelfast.text.scoring import tokenize
from aelfast.training.recipe import resolve
from aelfast.training.trainer import Job, train

COLDEST, HOTTEST, HALVINGS = 0.05, 1.6, 7


class Reproduction:
    """`job` holds what all the runs share, and its `out` is the folder of them all."""

    def __init__(
        self,
        study: Study,
        job: Job,
        test: Sequence[str],
        vectors: str | None,
        encoder: str | None,
        limit: int | None,
    ) -> None:
        self.study, self.job, self.vectors, self.encoder = study, job, vectors, encoder
        # Hours of training should not end on a mistyped name.
        readers = [name for name, system in study.systems.items() if system.reads_text]
        if readers and not job.text:
            raise UserError(f"{readers[0]} trains on non-dialogue text; give it with --text FILE")
        if job.text and not readers:
            raise UserError("none of these systems reads --text")
        if "seed" in job.settings:
            raise UserError("give the seeds with --seeds")
        language = resolve(next(iter(study.systems.values())).recipe, job.settings).text.language
        self.pairs = choose(read_pairs(test, job.options, language), limit)
        check_scorable(self.pairs, language, vectors, encoder)
        self.language = language

    def run(self, seeds: Sequence[int]) -> Results | None:
        """The results in the main process, and None in any other."""
        jobs = {seed: self._jobs(seed) for seed in seeds}
        for job in (job for each in jobs.values() for job in each.values()):
            resolve(job.recipe, job.settings)
        finished = []
        for seed, each in jobs.items():
            for name, job in each.items():
                say(f"Seed {seed}, {name}")
                finished.append(train(job))
        if not all(finished):
            return None
        training = read_pairs(self.job.data, self.job.options, self.language)
        retrieved = retrieve([query for query, _ in self.pairs], training, self.language)
        by_seed = {seed: self._compare(seed, each, retrieved) for seed, each in jobs.items()}
        return Results(self.study.title, by_seed)

    def _folder(self, seed: int) -> Path:
        return self.job.out / f"seed-{seed}"

    def _jobs(self, seed: int) -> dict[str, Job]:
        return {
            name: replace(
                self.job,
                recipe=system.recipe,
                out=self._folder(seed) / name,
                origin=self._folder(seed) / system.origin if system.origin else None,
                text=self.job.text if system.reads_text else (),
                settings=dict(system.settings) | self.job.settings | {"seed": seed},
            )
            for name, system in self.study.systems.items()
        }

    def _compare(self, seed: int, jobs: dict[str, Job], retrieved: list[str]) -> Comparison:
        say(f"Seed {seed}, scoring")
        bots = {name: load(job.out) for name, job in jobs.items()}
        for name, bot in list(bots.items()):
            if bot.decoding.best_of:
                bots[f"{name}, beam {bot.decoding.beam}"] = load(jobs[name].out, best_of=0)
        if (matched := self.study.matched_by_sampling) in bots:
            origin, queries = self.study.systems[matched].origin, [query for query, _ in self.pairs]
            temperature = matching_temperature(bots[origin], queries, dist_2(bots[matched], queries), seed)
            bots[f"{origin}, sampled"] = load(jobs[origin].out, temperature=temperature, seed=seed)
        comparison = Comparison(bots, self.pairs, self.vectors, self.encoder, {RETRIEVAL: retrieved})
        write_report(self._folder(seed) / "comparison.html", comparison, comparison.tables())
        return comparison


def matching_temperature(bot: Bot, queries: Sequence[str], goal: float, seed: int) -> float:
    """At which `bot`'s sampled replies have about `goal` as their dist-2."""
    low, high = COLDEST, HOTTEST
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        found = dist_2(bot, queries, temperature=middle, seed=seed)
        low, high = (middle, high) if found < goal or math.isnan(found) else (low, middle)
    return round((low + high) / 2, 3)


def dist_2(bot: Bot, queries: Sequence[str], **decoding: Any) -> float:
    return metrics.distinct(tokenize(bot.reply(queries, **decoding), bot.config.text.language), 2).value
