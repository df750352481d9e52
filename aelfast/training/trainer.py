"""From a command line's worth of choices to a finished run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from aelfast import models
from aelfast.bot import MANY_UNKNOWN
from aelfast.errors import UserError
from aelfast.kernels.rules import allowing_int8
from aelfast.models.networks import set_bias
from aelfast.runs import FORMAT_VERSION, Run, Summary
from aelfast.runs.folder import Manifest
from aelfast.text.corpus import Corpus, prepare
from aelfast.text.readers import ReadOptions
from aelfast.training import resumption
from aelfast.training.checkpoints import Checkpoint, Progress
from aelfast.training.cluster import Cluster
from aelfast.training.interrupts import Interrupts
from aelfast.training.loop import Loop
from aelfast.training.origin import Origin
from aelfast.training.output import Output
from aelfast.training.recipe import resolve, resolve_machine
from aelfast.training.stages import build_stages
from aelfast.training.validation import Validation

# With fewer training pairs than this, the model that generalises best says next to nothing.
FEW_PAIRS = 5000
_TEXT_STAGES = ("mimic", "lm_pretraining")


@dataclass(frozen=True)
class Job:
    """The arguments of `aelfast train`. `settings` are by dotted name."""

    recipe: str
    data: Sequence[str]
    out: Path
    valid: Sequence[str] = ()
    text: Sequence[str] = ()
    origin: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    options: ReadOptions = field(default_factory=ReadOptions)
    overwrite: bool = False

    @property
    def demo(self) -> bool:
        return list(self.data) == ["demo"]


def train(job: Job) -> Run | None:
    """Train, or resume. Gives the finished run in the main process, and None in any other."""
    if job.origin and job.origin.resolve() == job.out.resolve():
        raise UserError("--from and --out are the same folder; to resume a run, leave out --from")
    trainer = Trainer(job)
    try:
        with allowing_int8(trainer.machine.int8):
            return trainer.run()
    except RuntimeError as error:
        # On a CPU, torch reports this as a plain RuntimeError.
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError("out of memory; raise machine.accumulate, or lower the model's sizes") from None
    finally:
        trainer.output.release()


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.origin = origin = Origin(job.origin) if job.origin else None
        self.settings = ({"training.by_heart": False} if job.valid else {}) | job.settings
        self.context: dict[str, Any] = {
            "demo": job.demo,
            "origin": origin.run.config if origin else None,
        }
        self.machine = resolve_machine(job.recipe, self.settings, **self.context)
        self.cluster = Cluster(self.machine)
        self.output = Output(job.out, self.cluster.say)

    def run(self) -> Run | None:
        job, cluster, output = self.job, self.cluster, self.output
        old = cluster.on_main(lambda: resumption.stored_run(job.out, job.overwrite))
        version = resumption.defaults_version(old, job.overwrite)
        corpus, manifest = self._plan(version, old)
        # With --overwrite, an earlier version's defaults serve only to resume that version's run.
        if old and job.overwrite and version != FORMAT_VERSION and resumption.differences(old, manifest):
            corpus, manifest = self._plan(FORMAT_VERSION, old)
        config = self.config
        self._report(corpus)
        with _at_own_pace(cluster):
            networks = self._build(corpus)
        found = cluster.on_main(lambda: output.claim(manifest, corpus.codec, job.overwrite))
        if isinstance(found, Run):
            cluster.say(
                f"{job.out} has already finished, so nothing was trained; --overwrite trains it again"
            )
            return found if cluster.is_main else None
        cluster.say(cluster.describe())
        checkpoint = self._resume(found, networks) if found else self._start()
        networks.to(cluster.device)
        stages = build_stages(config, networks, corpus, Validation(corpus.valid, config.training, cluster))
        progress = checkpoint.progress
        with Interrupts() as interrupts:
            for index, stage in enumerate(stages[progress.stage :], progress.stage):
                if stage.name in self.inherited:
                    cluster.say(f"{stage.name}: skipped, since {job.origin} has ended it")
                    continue
                if index != progress.stage:
                    progress = progress.at_stage(index)
                    checkpoint = Checkpoint(progress, {})
                if stage.name == "mle" and not progress.step and self._resets_bias():
                    set_bias(networks.generator, torch.as_tensor(corpus.train.reply_counts()))
                outcome = Loop(
                    stage, checkpoint, cluster, output if cluster.is_main else None, interrupts
                ).run()
                progress.outcomes[stage.name] = outcome
                if stage is not stages[-1]:
                    cluster.say(outcome)
            run = cluster.on_main(lambda: output.finish(networks.state_dict(), progress))
        return run if cluster.is_main else None

    def _plan(self, version: int, old: Run | None) -> tuple[Corpus, Manifest]:
        """Read the command with the defaults of the format `version`, and prepare its data."""
        job, origin = self.job, self.origin
        config = resolve(job.recipe, self.settings, version=version, **self.context)
        self.config = config = replace(config, machine=self.machine)
        self.inherited = origin.ended(config) if origin else {}
        self.inherited.pop(config.stages[-1], None)
        self._check_inputs()
        if old and not job.overwrite:
            resumption.refuse(old, resumption.config_differences(old, config))
        split_seed = origin.run.summary().split_seed if origin else config.seed
        with _at_own_pace(self.cluster):
            corpus = self._prepare(split_seed)
        if self._added_units(corpus):
            # Every stage that reads dialogue has new words to learn.
            self.inherited = {name: said for name, said in self.inherited.items() if name in _TEXT_STAGES}
            self._check_inputs()
        summary = Summary(
            vocabulary_size=len(corpus.codec),
            unknown_rate=corpus.report.unknown_rate,
            data=corpus.fingerprint,
            origin=origin.fingerprint if origin else "",
            split_seed=split_seed,
            began_under=version,
        )
        return corpus, Manifest(summary=summary, config=config)

    def _resets_bias(self) -> bool:
        """The bias so far is that of --text, unless the run given by --from has learned to reply."""
        return self.config.mle.reset_bias and not (self.origin and self.origin.has_learned_to_reply())

    def _check_inputs(self) -> None:
        job, config = self.job, self.config
        readers: list[str] = [name for name in config.stages if name in _TEXT_STAGES]
        readers += ["mle"] if config.mle.lm_weight and "mle" in config.stages else []
        needing = [name for name in readers if name not in self.inherited]
        if needing and not job.text:
            raise UserError(
                f"the stage {needing[0]} of {config.name} trains on non-dialogue text; "
                "give it with --text FILE, one sentence a line"
            )
        if job.text and not (readers or config.training.text_for_vocabulary):
            raise UserError(f"no stage of {config.name} reads --text; mixed-lm and mixed-two-step do")
        if config.training.by_heart and job.valid:
            raise UserError("training.by_heart validates on the training pairs, so it takes no --valid")

    def _prepare(self, split_seed: int) -> Corpus:
        job, config, origin = self.job, self.config, self.origin
        # No other stage would teach the generator a new word.
        grow = config.training.grow_vocabulary and "mle" in config.stages

        def read(valid: Sequence[str]) -> Corpus:
            codec = origin.codec if origin else None
            return prepare(job.data, valid, job.text, config.text, job.options, split_seed, codec, grow)

        corpus = read(job.data if config.training.by_heart else job.valid)
        too_few = corpus.report.held_out and len(corpus.valid) < config.training.min_held_out
        return read(job.data) if too_few and self._has_other_data(corpus) else corpus

    def _has_other_data(self, corpus: Corpus) -> bool:
        """Whether there is a run to start from, and its data or split differed from `corpus`."""
        return self.origin is not None and corpus.fingerprint != self.origin.run.summary().data

    def _added_units(self, corpus: Corpus) -> int:
        return len(corpus.codec) - len(self.origin.codec) if self.origin else 0

    def _report(self, corpus: Corpus) -> None:
        job, report, say = self.job, corpus.report, self.cluster.say
        for line in report.lines():
            say(line)
        if added := self._added_units(corpus):
            say(f"{added:,} of the vocabulary's units are new, and were added to those of {job.origin}")
        if report.valid_unknown_rate > MANY_UNKNOWN:
            say(
                f"{report.valid_unknown_rate:.0%} of the validation words are not in the vocabulary. They "
                "all count as one word, so the perplexity says nothing of how well they are learned"
            )
        if not report.held_out and not job.valid:
            say("learning by heart: validation is on the training pairs, so its scores measure recall only")
        elif report.held_out and self._has_other_data(corpus):
            say(
                f"{job.origin} had other data or another split. If it was trained on the pairs held out "
                "here, validation will flatter the model; --valid gives pairs that it has not seen. "
                "To learn these replies by heart, add --set training.by_heart=true"
            )
        elif len(corpus.train) < FEW_PAIRS and not self.origin:
            say(
                f"{len(corpus.train):,} pairs are too few to learn a language from; "
                "to learn these replies by heart, add --set training.by_heart=true"
            )

    def _build(self, corpus: Corpus) -> models.Networks:
        """The first weights, which are ready before the run folder is made, in case they fail."""
        self.cluster.seed(self.config.seed)
        networks = models.build(self.config.model, corpus.codec)
        counts = sum(pairs.reply_counts() for pairs in (corpus.train, corpus.text) if pairs is not None)
        networks.initialise(torch.as_tensor(counts), corpus.codec)
        if self.origin:
            self.origin.load_into(networks, self.config, corpus.codec)
        return networks

    def _start(self) -> Checkpoint:
        seconds = self.origin.run.summary().seconds if self.origin else 0.0
        return Checkpoint(Progress(seconds=seconds, outcomes=dict(self.inherited)), {})

    def _resume(self, checkpoint: Checkpoint, networks: models.Networks) -> Checkpoint:
        progress = checkpoint.progress
        try:
            networks.load_state_dict(checkpoint.parts.pop("weights"))
            stage = self.config.stages[progress.stage]
        except (RuntimeError, LookupError):
            raise UserError(f"the checkpoints in {self.job.out} belong to another run") from None
        self.cluster.say(f"resuming from stage {stage}, step {progress.step}")
        return checkpoint


@contextmanager
def _at_own_pace(cluster: Cluster) -> Iterator[None]:
    """For work that may take one process hours longer than another, such as filling a machine's cache.

    The processes then meet in a group of their own, since the default group gives up after 10 minutes.
    """
    if cluster.size == 1:
        yield
        return
    group: Any = dist.new_group(timeout=timedelta(days=7))
    yield
    dist.all_reduce(arrived := torch.ones(1, device=cluster.device), group=group)
    arrived.item()  # On a GPU, this is what waits.
    dist.destroy_process_group(group)
