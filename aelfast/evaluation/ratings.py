"""Files of people's ratings, one JSON record a line, and what they add up to."""

import json
import os
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from aelfast.errors import UserError
from aelfast.evaluation.intervals import Score, ratio
from aelfast.evaluation.tables import Table, json_ready, with_margin
from aelfast.text.readers import read_lines

CRITERIA = ("relevance", "diversity")
ASPECTS = ("syntax", "meaning")


class System(NamedTuple):
    """A run with its decoding. The fingerprint is its identity, whatever a rater named the folder."""

    name: str
    fingerprint: str


@dataclass(frozen=True)
class Rating:
    """One answer: a preference between two systems, in the order shown, or the scores of one.

    `answer` is {"winner": 0, 1 or None for a tie, "criterion": ...} or {"syntax": 0-2, "meaning": 0-2}.
    """

    rater: str
    query: str
    systems: Sequence[System]
    replies: Sequence[Sequence[str]]
    answer: dict[str, Any]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def parse(cls, line: str) -> "Rating":
        record = json.loads(line)
        systems = [System(*pair) for pair in record["systems"]]
        rating = cls(**record | {"systems": systems, "id": record["id"]})
        answer = rating.answer
        if len(systems) == 2:
            valid = answer["winner"] in (0, 1, None) and answer["criterion"] in CRITERIA
        else:
            valid = len(systems) == 1 and all(answer[aspect] in (0, 1, 2) for aspect in ASPECTS)
        texts = [rating.rater, rating.query, rating.id, *(text for system in systems for text in system)]
        if not valid or not all(isinstance(text, str) for text in texts):
            raise ValueError("a field is out of range")
        return rating


def read(paths: Iterable[Path]) -> list[Rating]:
    """The ratings in `paths`. One that was copied into several files counts once."""
    ratings = {}
    for path in paths:
        for number, line in enumerate(read_lines(path, "utf-8"), 1):
            if line.strip():
                try:
                    rating = Rating.parse(line)
                except (ValueError, TypeError, KeyError, RecursionError):
                    raise UserError(f"{path}, line {number}: not a rating from `aelfast rate`") from None
                ratings[rating.id] = rating
    return list(ratings.values())


def append(path: Path, rating: Rating) -> None:
    """Add `rating` to the file, and return once it is on the disk."""
    line = json.dumps(asdict(rating), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    with path.open("a+b") as file:
        # An editor may have dropped the last line's end.
        file.seek(max(file.tell() - 1, 0))
        file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)
        file.flush()
        os.fsync(file.fileno())


def sign_test(wins: int, losses: int) -> float:
    """The two-sided probability of so uneven a split, were both outcomes equally likely."""
    from scipy.stats import binomtest

    return float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0


class Summary:
    """Win, loss and tie for each pair of systems, and mean scores for each system.

    Several ratings of one query are not independent, so tests and intervals count queries.
    """

    def __init__(self, ratings: Iterable[Rating]) -> None:
        groups: dict[frozenset[str], list[Rating]] = defaultdict(list)
        names: dict[str, str] = {}
        for rating in ratings:
            groups[frozenset(system.fingerprint for system in rating.systems)].append(rating)
            names = {system.fingerprint: system.name for system in rating.systems} | names
        uses = Counter(names.values())
        names = {key: f"{name} ({key[:6]})" if uses[name] > 1 else name for key, name in names.items()}
        self.pairs: list[dict[str, Any]] = []
        self.scores: list[dict[str, Any]] = []
        for keys, group in sorted(groups.items(), key=lambda item: sorted(map(names.__getitem__, item[0]))):
            first, *others = sorted(keys, key=names.__getitem__)
            if others:
                systems = {"system": names[first], "against": names[others[0]]}
                self.pairs.append(systems | _counts(group) | _preferences(group, first))
            else:
                self.scores.append({"system": names[first]} | _counts(group) | _means(group))

    def as_dict(self) -> dict[str, Any]:
        return json_ready({"pairs": self.pairs, "scores": self.scores})

    def tables(self) -> list[Table]:
        pairs = Table(
            "Preferences (Xu et al. 2017, Table 3)",
            ["Systems", "Raters", "Queries", "Wins", "Losses", "Ties", "p"],
            [
                [f"{row['system']} against {row['against']}", str(row["raters"]), str(row["queries"])]
                + [f"{row[key]} ({row[key] / row['ratings']:.0%})" for key in ("wins", "losses", "ties")]
                + [f"{row['p']:.3g}"]
                for row in self.pairs
            ],
            ["p is from a two-sided sign test, on each query's majority among its raters."],
        )
        scores = Table(
            "Mean scores from 0 to 2, with 95% intervals (Kim et al. 2018, Tables 2 and 3)",
            ["System", "Raters", "Queries", "Syntax", "Meaning"],
            [
                [row["system"], str(row["raters"]), str(row["queries"])]
                + [with_margin(Score(row[key], row[f"{key}_margin"]), 2) for key in ASPECTS]
                for row in self.scores
            ],
        )
        return [table for table in (pairs, scores) if table.rows]


def _counts(group: list[Rating]) -> dict[str, Any]:
    raters, queries = {rating.rater for rating in group}, {rating.query for rating in group}
    return {"ratings": len(group), "raters": len(raters), "queries": len(queries)}


def _preferences(group: list[Rating], system: str) -> dict[str, Any]:
    outcomes: Counter[int] = Counter()
    leads: Counter[str] = Counter()
    for rating in group:
        winner = rating.answer["winner"]
        outcome = 0 if winner is None else 1 if rating.systems[int(winner)].fingerprint == system else -1
        outcomes[outcome] += 1
        leads[rating.query] += outcome
    p = sign_test(sum(lead > 0 for lead in leads.values()), sum(lead < 0 for lead in leads.values()))
    return {"wins": outcomes[1], "losses": outcomes[-1], "ties": outcomes[0], "p": p}


def _means(group: list[Rating]) -> dict[str, Any]:
    by_query = defaultdict(list)
    for rating in group:
        by_query[rating.query].append(rating.answer)
    means = {}
    for aspect in ASPECTS:
        sums = [sum(answer[aspect] for answer in answers) for answers in by_query.values()]
        means[aspect], means[f"{aspect}_margin"] = ratio(sums, list(map(len, by_query.values())))
    return means
