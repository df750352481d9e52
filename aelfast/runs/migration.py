"""Run folders of earlier format versions: what they lack, and the defaults that they were trained with."""

from collections.abc import Collection
from typing import Any

from aelfast.runs.config import Config

FORMAT_VERSION = 2
# By version, the settings that it does not store, with the values that do what it did.
IMPLIED: dict[int, dict[str, Any]] = {1: {"config.ael.search_count": 0.0}, 2: {}}
_EARLIER_DEFAULTS = {
    "ael.min_steps": 400,
    "ael.learning_rate": 4e-4,
    "ael.decay": 0.5,
    "ael.mle_weight": 10.0,
    "ael.search_weight": 0.35,
    "ael.search_count": 0.0,
}


def kept_defaults(stored: Config, asked: Config, given: Collection[str]) -> dict[str, Any]:
    """The earlier defaults that a `stored` run keeps, so that the command which began it still resumes it."""
    old, new, default = stored.flat(), asked.flat(), Config().flat()
    return {
        key: earlier
        for key, earlier in _EARLIER_DEFAULTS.items()
        if key not in given and old[key] == earlier and new[key] == default[key]
    }
