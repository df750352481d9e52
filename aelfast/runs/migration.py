"""Earlier format versions: the settings that their runs lack, and the defaults and recipes that they had.

A release that adds a setting, or changes a default or a recipe, takes a new version.
"""

import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from aelfast.decoding.config import RERANKING, DecodeConfig
from aelfast.runs.config import MatcherConfig
from aelfast.schema import flatten

FORMAT_VERSION = 3
VERSIONS = range(1, FORMAT_VERSION + 1)

# The settings that each version added, with the values that do what the versions before it did.
ADDED: dict[int, dict[str, Any]] = {
    2: {"ael.search_count": 0.0},
    3: {
        "training.softmax": "full",
        "training.grow_vocabulary": False,
        "training.min_held_out": 0,
        "ael.adversarial_weight": 1.0,
        "ael.longest_rollout": 0.0,
        "ael.matcher_weight": 0.0,
        "ael.steering": False,
        "regs.beam_share": 0.0,
        "regs.policy_weight": 1.0,
        "mle.reset_bias": False,
        "training.text_for_vocabulary": False,
        "guard.margins": 0.0,
        "model.matcher": False,
        "decoding.best_of": 0,
        "decoding.noise_variance": 0.0,
        "decoding.top_p": 1.0,
        # Without a matcher, the rest have no effect.
        "model.matcher_size": 256,
        **flatten(asdict(MatcherConfig()), "matcher."),
        **{f"decoding.{name}": getattr(DecodeConfig, name) for name in RERANKING if name != "best_of"},
    },
}
_VERSION_2 = Path(__file__).with_name("version_2.toml")
# Where version 1's defaults differed from version 2's.
_VERSION_1 = {
    "ael.min_steps": 400,
    "ael.learning_rate": 4e-4,
    "ael.decay": 0.5,
    "ael.mle_weight": 10.0,
    "ael.search_weight": 0.35,
}


def _implied(version: int) -> dict[str, Any]:
    return {key: value for later, added in ADDED.items() if later > version for key, value in added.items()}


def upgrade(manifest: dict[str, Any], version: int) -> dict[str, Any]:
    """The flat content of a run.json of `version`, with what today's format adds."""
    implied = {f"config.{key}": value for key, value in _implied(version).items()}
    return {"summary.began_under": version} | implied | manifest


def earlier_release(version: int) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """An earlier version's defaults, and its recipes by name, each as the table of a recipe file."""
    stored = tomllib.loads(_VERSION_2.read_text(encoding="utf-8"))
    when = stored["defaults"].pop("when")
    defaults = flatten(stored["defaults"]) | _implied(version) | (_VERSION_1 if version == 1 else {})
    return defaults | {"when": when}, stored["recipes"]
