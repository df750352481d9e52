"""One study's comparisons over several seeds, as one set of tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from aelfast.evaluation.comparison import Comparison, score_tables
from aelfast.evaluation.intervals import Score
from aelfast.evaluation.scores import Scores
from aelfast.evaluation.tables import MISSING, Table
from aelfast.terminal import printable

SHOWN_REPLIES = 10


class Results:
    def __init__(self, title: str, by_seed: Mapping[int, Comparison]) -> None:
        self.title, self.by_seed = title, by_seed
        self.first_seed, self.first = next(iter(by_seed.items()))

    def heading(self) -> str:
        seeds = ", ".join(map(str, self.by_seed))
        if len(self.by_seed) == 1:
            return f"{self.title}. One seed, {seeds}. {self.first.heading()}"
        return (
            f"{self.title}. Replies to {len(self.first.pairs):,} queries. "
            f"Means over the seeds {seeds}; ± gives their standard deviation."
        )

    def scores(self) -> dict[str, Scores]:
        if len(self.by_seed) == 1:
            return self.first.scores

        def spread(name: str, key: str) -> Score:
            values = [comparison.scores[name][key].value for comparison in self.by_seed.values()]
            return Score(float(np.mean(values)), float(np.std(values, ddof=1)))

        return {
            name: Scores({key: spread(name, key) for key in own.values}, own.replies, 0, own.coverage)
            for name, own in self.first.scores.items()
        }

    def tables(self) -> list[Table]:
        runs = [
            table._replace(title=f"{table.title}, seed {seed}")
            for seed, comparison in self.by_seed.items()
            for table in (comparison.runs_table(), last_stages(comparison))
        ]
        return [*score_tables(self.scores(), self.first.novelty_notes()), *runs]

    def as_dict(self) -> dict[str, Any]:
        """For each seed, what `aelfast compare --json` gives."""
        return {str(seed): comparison.as_dict() for seed, comparison in self.by_seed.items()}

    def replies(self) -> str:
        lines = [f"Seed {self.first_seed}'s replies to the first queries"]
        for row, (query, _) in enumerate(self.first.pairs[:SHOWN_REPLIES]):
            lines += [
                f"> {query}",
                *(f"  {name}: {self.first.replies[name][row]}" for name in self.first.bots),
            ]
        return "\n".join(map(printable, lines))


def last_stages(comparison: Comparison) -> Table:
    """How each run's last stage went, from its log."""
    rows, notes = [], ["Accuracy and reward are those of the stage's first and last training records."]
    for run in {bot.run.path: bot.run for bot in comparison.bots.values()}.values():
        stage = run.config.stages[-1]
        records = [record for record in run.log() if (record["stage"], record["split"]) == (stage, "train")]
        steps = f"{max((record['step'] for record in records), default=0):,}"
        changes = (_change(records, key) for key in ("discriminator_accuracy", "reward"))
        rows.append([run.path.name, stage, steps, *changes])
        notes.append(f"{run.path.name}, {run.summary().outcomes[-1]}.")
    return Table(
        "The last stages", ["Run", "Stage", "Steps", "Discriminator's accuracy", "Reward"], rows, notes
    )


def _change(records: list[dict[str, Any]], key: str) -> str:
    values = [record[key] for record in records if key in record]
    return f"{values[0]:.3f} -> {values[-1]:.3f}" if values else MISSING
