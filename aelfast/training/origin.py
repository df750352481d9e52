"""The run that another starts from."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from aelfast.errors import UserError
from aelfast.models import Networks
from aelfast.runs import Config, Run
from aelfast.runs.folder import WEIGHTS, locate
from aelfast.text.codec import Codec
from aelfast.text.vocabulary import SPECIALS, UNK
from aelfast.training.recipe import DISCRIMINATOR_SHAPES


class Origin:
    def __init__(self, path: Path) -> None:
        self.run = Run.open(path)
        self.codec = self.run.codec()
        self.weights = self.run.weights()
        with locate(path, WEIGHTS).open("rb") as file:
            self.fingerprint = hashlib.file_digest(file, "sha256").hexdigest()

    def ended(self, config: Config) -> dict[str, str]:
        """The stages whose work carries over into a run of `config`, each with its outcome."""
        summary, networks = self.run.summary(), self._networks(config)
        needs = {name: name for name in ("language_model", "discriminator", "matcher")} | {"tune_mmi": ""}
        outcomes = zip(summary.ended, summary.outcomes, strict=False)
        return {name: outcome for name, outcome in outcomes if needs.get(name, "generator") in networks}

    def has_learned_to_reply(self) -> bool:
        return "mle" in (*self.run.config.stages, *self.run.summary().ended)

    def load_into(self, networks: Networks, config: Config, codec: Codec) -> None:
        """Give new `networks` this run's weights. `codec` has this run's units, and perhaps more."""
        added = codec.vocabulary.units[len(self.codec) - SPECIALS :]
        closest = torch.tensor([self.codec.vocabulary.closest(unit) for unit in added], dtype=torch.long)
        for name in self._networks(config):
            own = {key.partition(".")[2]: v for key, v in self.weights.items() if key.startswith(f"{name}.")}
            network = networks.get_submodule(name)
            try:
                for key, fresh in network.state_dict().items():
                    if added and fresh.shape[:1] == (len(codec),) and len(own[key]) == len(self.codec):
                        own[key] = torch.cat(
                            [own[key], _new_rows(own[key], fresh[len(self.codec) :], closest)]
                        )
                network.load_state_dict(own)
            except (RuntimeError, KeyError):
                raise UserError(
                    f"the weights in {self.run.path} do not fit its config and vocabulary"
                ) from None

    def _networks(self, config: Config) -> list[str]:
        """The networks that both runs have, at the same sizes."""
        old, new = self.run.config.flat(), config.flat()
        shared = ["language_model"]
        if old["model.matcher_size"] == new["model.matcher_size"]:
            shared += ["matcher"]
        if all(old[key] == new[key] for key in DISCRIMINATOR_SHAPES):
            shared += ["discriminator", "baseline"]
        return ["generator", *(name for name in shared if old[f"model.{name}"] and new[f"model.{name}"])]


def _new_rows(trained: Tensor, fresh: Tensor, closest: Tensor) -> Tensor:
    """The rows of N added units in a table (V, ...) or a bias (V,), given a new network's `fresh` rows.

    A new word starts from the mean of the `trained` rows, whose logit is never the highest, and a new spacing
    of an old word from the row `closest` (N,). A fresh bias is the log of the unit's frequency, so adding it
    leaves the old words nearly all of their probability. A fresh vector tells a new word from the others.
    """
    known = closest != UNK
    rows = trained.mean(0) + fresh
    rows[known] = trained[closest[known]] + (fresh[known] if trained.dim() == 1 else 0)
    return rows
