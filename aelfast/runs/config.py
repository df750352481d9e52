"""Every setting of a run, with its type, range and default. docs/training.md explains them."""

from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

from aelfast.decoding.config import Bonus, DecodeConfig, Weight
from aelfast.errors import UserError
from aelfast.models.config import ModelConfig
from aelfast.schema import Checked, Range, flatten
from aelfast.text.config import TextConfig

Count = Annotated[int, Range(0, 10**12)]
Positive = Annotated[int, Range(1, 10**9)]
Amount = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
Rate = Annotated[float, Range(1e-12, 100)]

StageName = Literal[
    "mimic", "lm_pretraining", "mle", "language_model", "tune_mmi", "matcher", "discriminator", "ael", "regs"
]


@dataclass(frozen=True)
class TrainingConfig(Checked):
    """What all stages share."""

    # Ends each stage after this many steps; 0 sets no limit.
    max_steps: Count = 0
    # Validate on the training pairs, so that the model that recalls them best is kept.
    by_heart: bool = False
    # The likelihood stages' loss. "auto" is the sampled softmax on a CPU, if the vocabulary is large enough.
    softmax: Literal["auto", "sampled", "full"] = "auto"
    valid_pairs: Positive = 5000
    valid_replies: Positive = 1000
    # With --from, add the data's new words to that run's vocabulary.
    grow_vocabulary: bool = True
    # With --from, data of which fewer pairs than this would be held out is learned by heart.
    min_held_out: Count = 2
    # Take --text for the vocabulary's sake, even if no stage trains on it.
    text_for_vocabulary: bool = False


@dataclass(frozen=True)
class MachineConfig(Checked):
    """How the work is carried out. These alone may change when a run is resumed."""

    device: Literal["auto", "cpu"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    # False turns off all 8-bit arithmetic: packed tables, and the loss's gradients for rare words.
    int8: bool = True
    # Each process takes its share of a batch in this many parts, to save memory.
    accumulate: Annotated[int, Range(1, 4096)] = 1
    # On one GPU, steps are replayed as CUDA graphs, which keep a second copy of a step's working memory.
    cuda_graphs: bool = True
    checkpoint_seconds: Amount = 15.0
    log_every: Positive = 20


@dataclass(frozen=True)
class StageConfig(Checked):
    """A stage takes `epochs` passes over its data, but from `min_steps` to `max_steps` (0: any) steps."""

    epochs: Annotated[float, Range(0, 10**6)] = 3.0
    min_steps: Count = 3000
    max_steps: Count = 0
    # Pairs in one optimiser step, over all processes.
    batch_size: Positive = 128
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: Rate = 1e-3
    # The rate falls linearly to zero over this last share of the steps.
    decay: Share = 0.5
    # The largest norm of a gradient; 0 allows any.
    clip: Amount = 5.0
    # 0 means twenty times in the stage, at least 50 steps apart.
    validate_every: Count = 0
    # Stop after this many validations in a row that were no better; 0 never stops.
    patience: Count = 4


@dataclass(frozen=True)
class PretrainingConfig(StageConfig):
    epochs: Annotated[float, Range(0, 10**6)] = 1.0
    min_steps: Count = 0
    batch_size: Positive = 32


@dataclass(frozen=True)
class MleConfig(StageConfig):
    # The weight of the encoder's and the decoder's losses as language models (Ramachandran et al. 2016).
    lm_weight: Amount = 0.0
    # The chance that a word of a query is left out.
    query_dropout: Share = 0.0
    # A generator that has not yet learned to reply starts with the replies' frequencies as its softmax bias.
    reset_bias: bool = True


@dataclass(frozen=True)
class LanguageModelConfig(StageConfig):
    epochs: Annotated[float, Range(0, 10**6)] = 1.0


@dataclass(frozen=True)
class TuneMmiConfig(Checked):
    """The grid that is searched for the best BLEU on validation pairs."""

    weights: Annotated[tuple[Weight, ...], Range(1)] = (0.1, 0.3, 0.5, 0.7)
    words: Annotated[tuple[Annotated[int, Range(1, 1000)], ...], Range(1)] = (1, 5)
    length_bonuses: Annotated[tuple[Bonus, ...], Range(1)] = (0.0, 0.5, 1.0)


@dataclass(frozen=True)
class MatcherConfig(StageConfig):
    epochs: Annotated[float, Range(0, 10**6)] = 2.0
    min_steps: Count = 100
    max_steps: Count = 5000
    # A query's own reply competes with all the others in its batch.
    batch_size: Positive = 512
    learning_rate: Rate = 0.1
    # The logits are the cosines times this.
    scale: Annotated[float, Range(0.001, 1000)] = 6.0
    word_dropout: Share = 0.3


@dataclass(frozen=True)
class DiscriminatorConfig(StageConfig):
    epochs: Annotated[float, Range(0, 10**6)] = 0.0
    min_steps: Count = 200
    batch_size: Positive = 64
    decay: Share = 0.0
    validate_every: Count = 100


@dataclass(frozen=True)
class AdversarialConfig(StageConfig):
    epochs: Annotated[float, Range(0, 10**6)] = 0.0
    min_steps: Count = 1000
    batch_size: Positive = 64
    learning_rate: Rate = 2e-4
    decay: Share = 0.0
    validate_every: Count = 100
    patience: Count = 0
    discriminator_rate: Rate = 1e-3
    # Whether [guard] picks the weights to keep. If not, the last ones are kept.
    guard: bool = True


@dataclass(frozen=True)
class AelConfig(AdversarialConfig):
    min_steps: Count = 400
    learning_rate: Rate = 7e-4
    decay: Share = 1.0
    # "fool" is -log D(generated); "features" is the paper's distance between pooled features.
    loss: Literal["fool", "features"] = "fool"
    straight_through: bool = True
    temperature: Annotated[float, Range(1e-3, 1e3)] = 1.0
    noise_variance: Amount = 0.1
    # A generated reply ends at its own end word, or else at the length of the real reply.
    stop_at_end: bool = True
    # It is also cut at this many times the mean length of the batch's real replies; 0 sets no such limit.
    longest_rollout: Annotated[float, Range(0, 1000)] = 1.5
    discriminator_every: Positive = 1
    mle_weight: Amount = 14.0
    # The beam's replies are teacher-forced too, with minus this share of `mle_weight`.
    search_weight: Share = 0.8
    # A word counts by half if the beam has lately used its bigram this often. At 0, all count in full.
    search_count: Amount = 3.0
    # The two terms whose gradients go through approximate embeddings: `loss`, and, after the stage matcher,
    # the matcher's cosine for sampled replies.
    adversarial_weight: Amount = 1.0
    matcher_weight: Amount = 30.0
    # Ease off as perplexity nears the guard's limit, and put off the beam's end word if replies shorten.
    steering: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.adversarial_weight or self.mle_weight):
            raise UserError("adversarial_weight and mle_weight cannot both be 0")


@dataclass(frozen=True)
class RegsConfig(AdversarialConfig):
    min_steps: Count = 400
    learning_rate: Rate = 5e-4
    decay: Share = 1.0
    validate_every: Count = 50
    # A prefix is rewarded by sampled completions of it, or by a discriminator trained on prefixes.
    reward: Literal["completions", "prefixes"] = "prefixes"
    completions: Annotated[int, Range(1, 1000)] = 5
    discriminator_steps: Annotated[int, Range(1, 1000)] = 1
    baseline_rate: Rate = 1e-3
    # The share of the discriminator's negatives that are the beam's replies. The rest are samples.
    beam_share: Share = 0.5
    # The weight of the policy's loss, against teacher forcing's 1.
    policy_weight: Amount = 30.0


@dataclass(frozen=True)
class GuardConfig(Checked):
    """How far an adversarial stage's validation scores may fall behind those that it started with."""

    perplexity_ratio: Annotated[float, Range(1)] = 1.15
    length_ratio: Share = 0.9
    repetition_rise: Share = 0.02
    match_drop: Amount = 0.01
    # Length, repetition and Match may miss their limits by this many half-widths of their 95% intervals.
    margins: Amount = 1.0
    # Collapse is a dist-2 under this share of the start's, or a perplexity over its inverse.
    collapse_ratio: Share = 0.5


@dataclass(frozen=True)
class Config(Checked):
    """A recipe with every default filled in. Each stage has the section of its own name."""

    name: str = "custom"
    seed: Annotated[int, Range(0, 2**63 - 1)] = 0
    stages: tuple[StageName, ...] = ("mle",)
    text: TextConfig = field(default_factory=TextConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    decoding: DecodeConfig = field(default_factory=DecodeConfig)
    training: TrainingConfig = TrainingConfig()
    machine: MachineConfig = MachineConfig()
    mimic: PretrainingConfig = PretrainingConfig()
    lm_pretraining: PretrainingConfig = PretrainingConfig()
    mle: MleConfig = MleConfig()
    language_model: LanguageModelConfig = LanguageModelConfig()
    tune_mmi: TuneMmiConfig = TuneMmiConfig()
    matcher: MatcherConfig = MatcherConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    ael: AelConfig = AelConfig()
    regs: RegsConfig = RegsConfig()
    guard: GuardConfig = GuardConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.stages or len(set(self.stages)) < len(self.stages):
            raise UserError(f"stages must name at least one stage, and each once, not {list(self.stages)}")

    def flat(self) -> dict[str, Any]:
        """Every setting by its dotted name."""
        return flatten(asdict(self))
