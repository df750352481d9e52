"""Which weights an adversarial stage may keep. Diversity is cheap if replies may turn short, or to noise."""

from aelfast.runs.config import GuardConfig
from aelfast.training.checkpoints import Scores


def breaches(scores: Scores, start: Scores, guard: GuardConfig) -> list[str]:
    """The scores that did not hold, against those at the stage's `start`. A NaN never holds."""
    held = {
        "perplexity": scores["perplexity"] <= guard.perplexity_ratio * start["perplexity"],
        "length": scores["length"] >= guard.length_ratio * start["length"],
        "repetition": scores["repetition"] <= start["repetition"] + guard.repetition_rise,
        "match": scores["match"] >= start["match"] - guard.match_drop,
    }
    return [name for name, kept in held.items() if not kept]


def collapsed(scores: Scores, start: Scores, guard: GuardConfig) -> bool:
    """Whether the replies have become nearly all alike, or the model has lost its language."""
    return not (
        scores["dist_2"] >= guard.collapse_ratio * start["dist_2"]
        and guard.collapse_ratio * scores["perplexity"] <= start["perplexity"]
    )
