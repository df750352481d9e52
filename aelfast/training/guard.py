"""Which weights an adversarial stage may keep. Diversity is cheap if replies may turn short, or to noise."""

import math
from typing import NamedTuple

import numpy as np

from aelfast.runs.config import GuardConfig
from aelfast.training.checkpoints import Scores


class Breach(NamedTuple):
    """A `score` that did not hold, the `setting` that limits it, and the value that would let it hold."""

    score: str
    setting: str
    needed: float


def breaches(scores: Scores, start: Scores, guard: GuardConfig, margins: Scores) -> list[Breach]:
    """The scores that did not hold, against those at the stage's `start`. A NaN never holds.

    `margins` are the half-widths of the 95% intervals of the scores that depend on which queries were drawn.
    """
    slack = {name: guard.margins * margin for name, margin in margins.items() if math.isfinite(margin)}
    length = (scores["length"] + slack.get("length", 0)) / max(start["length"], 1e-9)
    repetition = scores["repetition"] - slack.get("repetition", 0) - start["repetition"]
    match = start["match"] - scores["match"] - slack.get("match", 0)
    perplexity = scores["perplexity"] / start["perplexity"]
    held = {
        Breach("perplexity", "perplexity_ratio", perplexity): perplexity <= guard.perplexity_ratio,
        Breach("length", "length_ratio", length): length >= guard.length_ratio,
        Breach("repetition", "repetition_rise", repetition): repetition <= guard.repetition_rise,
        Breach("match", "match_drop", match): match <= guard.match_drop,
    }
    return [breach for breach, kept in held.items() if not kept]


def advice(found: list[Breach]) -> str:
    """What did not hold, and the settings that would have let it pass."""
    settings = []
    for _, setting, needed in found:
        outward = np.floor if setting == "length_ratio" else np.ceil
        settings.append(f"guard.{setting}={outward(1000 * needed) / 1000:g}")
    scores = " and ".join(breach.score for breach in found)
    return f"The last more diverse one failed on {scores}; --set {' '.join(settings)} would allow it"


def collapsed(scores: Scores, start: Scores, guard: GuardConfig) -> bool:
    """Whether the replies have become nearly all alike, or the model has lost its language."""
    return not (
        scores["dist_2"] >= guard.collapse_ratio * start["dist_2"]
        and guard.collapse_ratio * scores["perplexity"] <= start["perplexity"]
    )
