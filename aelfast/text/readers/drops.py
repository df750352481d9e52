"""The count of what was left out."""

from dataclasses import dataclass, field


@dataclass
class Drops:
    """For each reason, how many pairs were dropped and the line of the first."""

    reasons: dict[str, tuple[int, int]] = field(default_factory=dict)

    def add(self, reason: str, line: int, count: int = 1) -> None:
        before, first = self.reasons.get(reason, (0, line))
        self.reasons[reason] = (before + count, first)

    def describe(self, place: str = "line") -> list[str]:
        return [f"{n:,} {reason} (first at {place} {line})" for reason, (n, line) in self.reasons.items()]
