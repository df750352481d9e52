"""A class per stage, each with the config section of its own name."""

from aelfast.models import Networks
from aelfast.runs import Config
from aelfast.text.corpus import Corpus
from aelfast.training.stages.adversarial import Adversarial, DiscriminatorPretraining
from aelfast.training.stages.ael import Ael
from aelfast.training.stages.base import Stage
from aelfast.training.stages.likelihood import LanguageModelPretraining, Mimic, Mle, ReplyLanguageModel
from aelfast.training.stages.matching import Matching
from aelfast.training.stages.mmi import TuneMmi
from aelfast.training.stages.regs import Regs
from aelfast.training.validation import Validation

_KINDS = (
    Mimic,
    LanguageModelPretraining,
    Mle,
    ReplyLanguageModel,
    TuneMmi,
    Matching,
    DiscriminatorPretraining,
    Ael,
    Regs,
)
STAGES: dict[str, type[Stage]] = {kind.name: kind for kind in _KINDS}


def build_stages(config: Config, networks: Networks, corpus: Corpus, validation: Validation) -> list[Stage]:
    stages = [STAGES[name](config, networks, corpus, validation) for name in config.stages]
    for index, stage in enumerate(stages):
        if isinstance(stage, DiscriminatorPretraining):
            stage.opponent = next(later for later in stages[index:] if isinstance(later, Adversarial))
    return stages
