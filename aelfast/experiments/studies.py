"""Which systems each of the papers' experiments compares."""

from collections.abc import Collection
from typing import Any, NamedTuple

from aelfast.errors import UserError


class System(NamedTuple):
    recipe: str
    # The system whose weights it starts from, which comes earlier in its study.
    origin: str = ""
    settings: tuple[tuple[str, Any], ...] = ()
    reads_text: bool = False


class Study(NamedTuple):
    title: str
    systems: dict[str, System]
    # A system that sampling from its origin is to equal in dist-2, as a further row.
    matched_by_sampling: str = ""

    def only(self, names: Collection[str]) -> "Study":
        """With `names` and their origins alone, if there are any."""
        if unknown := sorted(set(names) - self.systems.keys()):
            raise UserError(f"this study has no system {unknown[0]!r}; it has {', '.join(self.systems)}")
        kept = {*names, *(self.systems[name].origin for name in names)} or self.systems.keys()
        return self._replace(systems={name: each for name, each in self.systems.items() if name in kept})


_MLE = "seq2seq"
# The published recipe moves slowly, so it gets five times its usual steps.
_PATIENT = ("ael.min_steps", 5000), ("ael.validate_every", 500)
_WITHOUT_AEL = ("stages", ["mle", "matcher", "ael"]), ("ael.adversarial_weight", 0), ("ael.matcher_weight", 0)
# Xu et al. search, so their studies leave the matcher out.
_BY_BEAM = (("stages", ["mle", "discriminator", "ael"]),)

STUDIES = {
    "xu": Study(
        "Xu et al. 2017, Tables 1 and 2",
        {
            _MLE: System(_MLE),
            "mmi-anti": System("mmi-anti", _MLE),
            "adver-regs": System("adver-regs", _MLE),
            "gan-ael-paper": System("gan-ael-paper", _MLE, _PATIENT),
            "gan-ael": System("gan-ael", _MLE, _BY_BEAM),
        },
        matched_by_sampling="gan-ael",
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
                "gan-ael", _MLE, (*_BY_BEAM, ("model.windows", windows))
            )
            for windows in ([1], [1, 2], [1, 2, 3], [1, 2, 3, 4])
        },
    ),
    "kim": Study(
        "Kim et al. 2018, Tables 2 and 3",
        {name: System(name) for name in ("word-only", "syllable-only", "mixed")}
        | {name: System(name, reads_text=True) for name in ("mixed-lm", "mixed-two-step")},
    ),
}
