"""One study's comparisons over several seeds, as one set of tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from aelfast.evaluation.comparison import Comparison, score_tables
from aelfast.evaluation.intervals import Score
from aelfast.evaluation.scores import Scores
from aelfast.evaluation.tables import Table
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
            (table := comparison.runs_table())._replace(title=f"{table.title}, seed {seed}")
            for seed, comparison in self.by_seed.items()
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
