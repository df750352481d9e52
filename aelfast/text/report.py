"""What will be trained on, for a person or a log."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np


def length_summary(lengths: np.ndarray) -> dict[str, float]:
    median, high = np.percentile(lengths, [50, 95])
    return {
        "mean": float(lengths.mean()),
        "median": float(median),
        "p95": float(high),
        "max": int(lengths.max()),
    }


@dataclass(frozen=True)
class Report:
    """Rates are fractions of words. `files` holds each source's name, role, format, counts and examples."""

    files: list[dict[str, Any]]
    train_pairs: int
    valid_pairs: int
    sentences: int
    held_out: bool
    copies_removed: int  # further copies of held-out pairs
    overlap: int  # validation pairs that are also training pairs
    query_length: dict[str, float]
    response_length: dict[str, float]
    vocabulary: int
    units: str
    unknown_rate: float
    valid_unknown_rate: float
    warnings: list[str]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def lines(self) -> list[str]:
        lines, shown = [], set()
        for file in self.files:
            noun = {"train": "pairs", "valid": "validation pairs", "text": "sentences"}[file["role"]]
            dropped = sum(drop["count"] for drop in file["dropped"])
            lines.append(
                f"{file['name']} ({file['format']}): {file['kept']:,} {noun} kept, {dropped:,} dropped"
            )
            lines += [
                f"  {drop['count']:,} {drop['reason']} (first at {drop['first']})" for drop in file["dropped"]
            ]
            if (kind := (file["role"], file["format"])) not in shown:  # once, for a folder of subtitles
                shown.add(kind)
                examples = ([repr(" ".join(side.split())) for side in pair] for pair in file["examples"])
                lines += [f"  {query} -> {response}" for query, response in examples]
        origin = "held out" if self.held_out else "given"
        lines.append(
            f"Pairs: {self.train_pairs:,} for training, {self.valid_pairs:,} {origin} for validation"
        )
        if self.copies_removed:
            lines.append(f"  {self.copies_removed:,} further copies of the held-out pairs are not trained on")
        lines.append(f"Overlap: {self.overlap:,} validation pairs are also training pairs")
        for side, length in (("query", self.query_length), ("response", self.response_length)):
            spread = f"median {length['median']:.0f}, 95% within {length['p95']:.0f}, longest {length['max']}"
            lines.append(f"Length of a {side}: mean {length['mean']:.1f} words, {spread}")
        lines.append(f"Vocabulary: {self.vocabulary:,} {self.units} units")
        lines.append(
            f"Unknown words: {self.unknown_rate:.2%} in training, {self.valid_unknown_rate:.2%} in validation"
        )
        return lines + [f"Warning: {warning}" for warning in self.warnings]
