"""The run that another starts from."""

import hashlib
from pathlib import Path

from aelfast.errors import UserError
from aelfast.models import Networks
from aelfast.runs import Config, Run
from aelfast.runs.folder import WEIGHTS
from aelfast.training.recipe import DISCRIMINATOR_SHAPES


class Origin:
    def __init__(self, path: Path) -> None:
        self.run = Run.open(path)
        self.codec = self.run.codec()
        self.weights = self.run.weights()
        with (path / WEIGHTS).open("rb") as file:
            self.fingerprint = hashlib.file_digest(file, "sha256").hexdigest()

    def ended(self, config: Config) -> dict[str, str]:
        """The stages whose work carries over into a run of `config`, each with its outcome."""
        summary, networks = self.run.summary(), self._networks(config)
        needs = {"language_model": "language_model", "discriminator": "discriminator", "tune_mmi": ""}
        outcomes = zip(summary.ended, summary.outcomes, strict=False)
        return {name: outcome for name, outcome in outcomes if needs.get(name, "generator") in networks}

    def load_into(self, networks: Networks, config: Config) -> None:
        for name in self._networks(config):
            own = {key.partition(".")[2]: v for key, v in self.weights.items() if key.startswith(f"{name}.")}
            try:
                networks.get_submodule(name).load_state_dict(own)
            except RuntimeError:
                raise UserError(
                    f"the weights in {self.run.path} do not fit its config and vocabulary"
                ) from None

    def _networks(self, config: Config) -> list[str]:
        """The networks that both runs have, at the same sizes."""
        old, new = self.run.config.flat(), config.flat()
        shared = ["language_model"]
        if all(old[key] == new[key] for key in DISCRIMINATOR_SHAPES):
            shared += ["discriminator", "baseline"]
        return ["generator", *(name for name in shared if old[f"model.{name}"] and new[f"model.{name}"])]
