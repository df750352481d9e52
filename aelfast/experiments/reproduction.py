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
from aelfast.runs import Run
from aelfast.terminal import say
from aelfast.text.analysers import analyse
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
        needing = [name for name, system in study.systems.items() if system.needs_text]
        if needing and not job.text:
            raise UserError(f"{needing[0]} trains on non-dialogue text; give it with --text FILE")
        if job.text and not any(system.reads_text for system in study.systems.values()):
            raise UserError("none of these systems reads --text")
        if "seed" in job.settings:
            raise UserError("give the seeds with --seeds")
        recipe = study.lengths_of or next(iter(study.systems.values())).recipe
        text = resolve(recipe, job.settings, demo=job.demo).text
        self.text, self.settings = text, {"text.min_length": text.min_length} | job.settings
        self.pairs = choose(self._read(test), limit)
        check_scorable(self.pairs, text.language, vectors, encoder)

    def run(self, seeds: Sequence[int]) -> Results | None:
        """The results in the main process, and None in any other."""
        jobs = {seed: self._jobs(seed) for seed in seeds}
        for job in (job for each in jobs.values() for job in each.values()):
            resolve(job.recipe, job.settings)
        finished = []
        for seed, each in jobs.items():
            for name, job in each.items():
                say(f"Seed {seed}, {name}")
                if repeated := self.study.systems[name].repeats:
                    step = most_diverse_step(Run.open(each[repeated].out))
                    job = replace(job, settings=job.settings | {"ael.max_steps": step})
                finished.append(train(job))
        if not all(finished):
            return None
        training = read_pairs(self.job.data, self.job.options, self.text.language)
        retrieved = retrieve([query for query, _ in self.pairs], training, self.text.language)
        by_seed = {seed: self._compare(seed, each, retrieved) for seed, each in jobs.items()}
        return Results(self.study.title, by_seed)

    def _read(self, files: Sequence[str]) -> list[tuple[str, str]]:
        """The pairs that are long enough to be trained on."""
        pairs, shortest = list(read_pairs(files, self.job.options, self.text.language)), self.text.min_length
        sides = (analyse(side, self.text.language) for side in zip(*pairs, strict=True))
        kept = [pair for pair, *words in zip(pairs, *sides, strict=True) if min(map(len, words)) >= shortest]
        if not kept:
            raise UserError(f"no test pair has text.min_length, {shortest} words, on both sides")
        return kept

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
                settings=dict(system.settings) | self.settings | {"seed": seed},
            )
            for name, system in self.study.systems.items()
        }

    def _compare(self, seed: int, jobs: dict[str, Job], retrieved: list[str]) -> Comparison:
        say(f"Seed {seed}, scoring")
        bots = {name: load(job.out) for name, job in jobs.items()}
        for name, bot in list(bots.items()):
            if bot.decoding.best_of:
                bots[f"{name}, beam {bot.decoding.beam}"] = load(jobs[name].out, best_of=0)
            if self.study.systems[name].with_noise:
                noise = bot.config.ael.noise_variance
                bots[f"{name}, noise"] = load(jobs[name].out, noise_variance=noise, seed=seed)
        if (matched := self.study.matched_by_sampling) in bots:
            origin, queries = self.study.systems[matched].origin, [query for query, _ in self.pairs]
            temperature = matching_temperature(bots[origin], queries, dist_2(bots[matched], queries), seed)
            bots[f"{origin}, sampled"] = load(jobs[origin].out, temperature=temperature, seed=seed)
        comparison = Comparison(bots, self.pairs, self.vectors, self.encoder, {RETRIEVAL: retrieved})
        write_report(self._folder(seed) / "comparison.html", comparison, comparison.tables())
        return comparison


def most_diverse_step(run: Run) -> int:
    """The step of the stage ael, past its start, whose validation had the highest dist-2."""
    found = [record for record in run.log() if (record["stage"], record["split"]) == ("ael", "valid")]
    if not found:
        raise UserError(f"{run.path} has no log of the stage ael; remove the folder to train it again")
    return max(found, key=lambda record: (record["step"] > 0, record.get("dist_2", 0)))["step"]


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
