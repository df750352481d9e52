"""From a command line's worth of choices to a finished run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from aelfast import models
from aelfast.errors import UserError
from aelfast.runs import FORMAT_VERSION, Run, Summary
from aelfast.runs.folder import Manifest
from aelfast.text.corpus import Corpus, prepare
from aelfast.text.readers import ReadOptions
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


def train(job: Job) -> Run | None:
    """Train, or resume. Gives the finished run in the main process, and None in any other."""
    if job.origin and job.origin.resolve() == job.out.resolve():
        raise UserError("--from and --out are the same folder; to resume a run, leave out --from")
    trainer = Trainer(job)
    try:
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
        settings = ({"training.by_heart": False} if job.valid else {}) | job.settings
        context: dict[str, Any] = {"demo": list(job.data) == ["demo"], "origin": origin and origin.run.config}
        machine = resolve_machine(job.recipe, settings, **context)
        self.cluster = Cluster(machine)
        self.output = Output(job.out, self.cluster.say)
        self.version = FORMAT_VERSION if job.overwrite else self.cluster.on_main(self.output.version)
        config = resolve(job.recipe, settings, version=self.version, **context)
        self.config = config = replace(config, machine=machine)
        self.inherited = origin.ended(config) if origin else {}
        self.inherited.pop(config.stages[-1], None)
        self.split_seed = origin.run.summary().split_seed if origin else config.seed
        self._check_inputs()

    def run(self) -> Run | None:
        job, config, cluster, output = self.job, self.config, self.cluster, self.output
        cluster.on_main(lambda: output.check(config, job.overwrite))
        corpus = self._prepare()
        networks = self._build(corpus)
        found = cluster.on_main(lambda: output.claim(self._manifest(corpus), corpus.codec, job.overwrite))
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
                outcome = Loop(
                    stage, checkpoint, cluster, output if cluster.is_main else None, interrupts
                ).run()
                progress.outcomes[stage.name] = outcome
                if stage is not stages[-1]:
                    cluster.say(outcome)
            run = cluster.on_main(lambda: output.finish(networks.state_dict(), progress))
        return run if cluster.is_main else None

    def _check_inputs(self) -> None:
        job, config = self.job, self.config
        readers: list[str] = [name for name in config.stages if name in ("mimic", "lm_pretraining")]
        readers += ["mle"] if config.mle.lm_weight and "mle" in config.stages else []
        needing = [name for name in readers if name not in self.inherited]
        if needing and not job.text:
            raise UserError(
                f"the stage {needing[0]} of {config.name} trains on non-dialogue text; "
                "give it with --text FILE, one sentence a line"
            )
        if job.text and not readers:
            raise UserError(f"no stage of {config.name} reads --text; mixed-lm and mixed-two-step do")
        if config.training.by_heart and job.valid:
            raise UserError("training.by_heart validates on the training pairs, so it takes no --valid")

    def _prepare(self) -> Corpus:
        job, config, cluster = self.job, self.config, self.cluster
        valid = job.data if config.training.by_heart else job.valid
        codec = self.origin.codec if self.origin else None
        # The first process on each machine fills the cache for the others.
        with cluster.accelerator.local_main_process_first():
            corpus = prepare(job.data, valid, job.text, config.text, job.options, self.split_seed, codec)
        for line in corpus.report.lines():
            cluster.say(line)
        if config.training.by_heart:
            cluster.say(
                "learning by heart: validation is on the training pairs, so its scores measure recall only"
            )
        elif self.origin and not job.valid and corpus.fingerprint != self.origin.run.summary().data:
            cluster.say(
                f"{job.origin} had other data or another split. If it was trained on the pairs held out "
                "here, validation will flatter the model; --valid gives pairs that it has not seen"
            )
        elif len(corpus.train) < FEW_PAIRS and not self.origin:
            cluster.say(
                f"{len(corpus.train):,} pairs are too few to learn a language from; "
                "to learn these replies by heart, add --set training.by_heart=true"
            )
        return corpus

    def _manifest(self, corpus: Corpus) -> Manifest:
        summary = Summary(
            vocabulary_size=len(corpus.codec),
            unknown_rate=float(corpus.report.as_dict()["unknown_rate"]),
            data=corpus.fingerprint,
            origin=self.origin.fingerprint if self.origin else "",
            split_seed=self.split_seed,
            began_under=self.version,
        )
        return Manifest(summary=summary, config=self.config)

    def _build(self, corpus: Corpus) -> models.Networks:
        """The first weights, which are ready before the run folder is made, in case they fail."""
        self.cluster.seed(self.config.seed)
        networks = models.build(self.config.model, corpus.codec)
        counts = sum(pairs.reply_counts() for pairs in (corpus.train, corpus.text) if pairs is not None)
        networks.initialise(torch.as_tensor(counts), corpus.codec)
        if self.origin:
            self.origin.load_into(networks, self.config)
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
