"""Which systems each of the papers' experiments compares."""

from collections.abc import Collection
from typing import Any, NamedTuple

from aelfast.errors import UserError

Settings = tuple[tuple[str, Any], ...]


class System(NamedTuple):
    recipe: str
    # The system whose weights it starts from, which comes earlier in its study.
    origin: str = ""
    settings: Settings = ()
    # Whether it needs --text. With `training.text_for_vocabulary`, it takes any that there is.
    needs_text: bool = False
    # An earlier system. This one repeats its stage ael, up to the validation that had the highest dist-2.
    repeats: str = ""
    # Whether it is scored a second time, decoding with the noise that Xu et al. train with.
    with_noise: bool = False

    @property
    def reads_text(self) -> bool:
        return self.needs_text or _TEXT_FOR_VOCABULARY in self.settings


class Study(NamedTuple):
    title: str
    systems: dict[str, System]
    # A system that sampling from its origin is to equal in dist-2, as a further row.
    matched_by_sampling: str = ""
    # A recipe whose `text.min_length` holds for every system, and for the test pairs.
    lengths_of: str = ""

    def only(self, names: Collection[str]) -> "Study":
        """With `names` and the systems that they depend on alone, if there are any."""
        if unknown := sorted(set(names) - self.systems.keys()):
            raise UserError(f"this study has no system {unknown[0]!r}; it has {', '.join(self.systems)}")
        needed = (
            other for name in names for other in (self.systems[name].origin, self.systems[name].repeats)
        )
        kept = {*names, *needed} or self.systems.keys()
        return self._replace(systems={name: each for name, each in self.systems.items() if name in kept})


_MLE, _PAPER = "seq2seq", "gan-ael-paper"
# The published recipe moves slowly, so it gets more than its usual steps.
_PATIENT = ("ael.min_steps", 2000), ("ael.validate_every", 200)
_WITHOUT_AEL = ("stages", ["mle", "matcher", "ael"]), ("ael.adversarial_weight", 0), ("ael.matcher_weight", 0)
# Xu et al. search, so their studies leave the matcher out.
_BY_BEAM = (("stages", ["mle", "discriminator", "ael"]),)
# The discriminator is then all that moves the generator from its start, and no guard hides the outcome.
_ADVERSARIAL_ONLY = (*_BY_BEAM, ("ael.search_weight", 0), ("ael.guard", False))

_KIMS_STAGES = ("mimic", "lm_pretraining", "mle")
_FIXED_RATE = tuple((f"{stage}.decay", 0) for stage in _KIMS_STAGES)
# Five epochs of a small corpus are few steps, so the dialogue step goes on until validation stops improving.
_CONVERGED = (*_FIXED_RATE, ("mle.epochs", 50), ("mle.validate_every", 500), ("mle.patience", 3))
_PLAIN_SGD = (*_FIXED_RATE, *((f"{stage}.optimizer", "sgd") for stage in _KIMS_STAGES))
_TEXT_FOR_VOCABULARY = "training.text_for_vocabulary", True

STUDIES = {
    "xu": Study(
        "Xu et al. 2017, Tables 1 and 2",
        {
            _MLE: System(_MLE, with_noise=True),
            "mmi-anti": System("mmi-anti", _MLE),
            "adver-regs": System("adver-regs", _MLE),
            _PAPER: System(_PAPER, _MLE, _PATIENT, with_noise=True),
            f"{_PAPER}-best": System(_PAPER, _MLE, _PATIENT, repeats=_PAPER, with_noise=True),
            "gan-ael": System("gan-ael", _MLE, _BY_BEAM),
        },
        matched_by_sampling="gan-ael",
        lengths_of=_PAPER,
    ),
    "relevance": Study(
        "The relevance of gan-ael's replies",
        {
            _MLE: System(_MLE),
            "gan-ael": System("gan-ael", _MLE),
            "no-ael-gradient": System("gan-ael", _MLE, _WITHOUT_AEL),
        },
    ),
    "windows": Study(
        "Xu et al. 2017, Figure 2",
        {_MLE: System(_MLE)}
        | {
            f"windows-{'-'.join(map(str, windows))}": System(
                "gan-ael", _MLE, (*_ADVERSARIAL_ONLY, ("model.windows", windows))
            )
            for windows in ([1], [1, 2], [1, 2, 3], [1, 2, 3, 4])
        },
        lengths_of=_PAPER,
    ),
    "kim": Study(
        "Kim et al. 2018, Tables 2 and 3",
        {
            "word-only": System("word-only", settings=_CONVERGED),
            "syllable-only": System("syllable-only", settings=_CONVERGED),
            "mixed": System("mixed", settings=(*_CONVERGED, _TEXT_FOR_VOCABULARY)),
            "mixed-lm": System("mixed-lm", settings=_CONVERGED, needs_text=True),
            "mixed-two-step": System("mixed-two-step", settings=_CONVERGED, needs_text=True),
            "mixed-two-step-sgd": System("mixed-two-step", settings=_PLAIN_SGD, needs_text=True),
        },
    ),
}
