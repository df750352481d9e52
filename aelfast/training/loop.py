"""The one training loop."""

import time
from collections import defaultdict

import torch
from torch import Tensor

from aelfast.errors import UserError
from aelfast.training.checkpoints import Checkpoint, Progress
from aelfast.training.cluster import Cluster
from aelfast.training.interrupts import Interrupts
from aelfast.training.meter import Meter
from aelfast.training.output import Output
from aelfast.training.stages.base import Stage, describe
from aelfast.training.steps import Result, Stepper
from aelfast.training.validation import perplexity

# Training stops at this many steps in a row whose loss or gradient is not finite.
MAX_SKIPS = 3


class Loop:
    """Takes `stage` from `checkpoint` to its end. `output` is None in all processes but the main one."""

    def __init__(
        self,
        stage: Stage,
        checkpoint: Checkpoint,
        cluster: Cluster,
        output: Output | None,
        interrupts: Interrupts,
    ) -> None:
        self.stage, self.cluster, self.output, self.interrupts = stage, cluster, output, interrupts
        self.progress: Progress = checkpoint.progress
        self.stepper = Stepper(stage, cluster, self.progress.sampled if self.progress.step else None)
        self.progress.sampled = stage.sampled
        for name, optimizer in self.stepper.optimizers.items():
            optimizer.load_state(checkpoint.parts.get(name, {}))
        for name, saved in checkpoint.parts.get("memory", {}).items():
            stage.memory()[name].copy_(saved)
        self.best: dict[str, Tensor] = checkpoint.parts.get("best", {})
        self.total = min(stage.planned_steps(), stage.config.training.max_steps or stage.planned_steps())
        self._window: list[Result] = []
        self._busy = 0.0
        self._clock = time.monotonic()
        self._plan_save(0.0)

    def run(self) -> str:
        """Train, leave the best weights in the networks, and say how it went."""
        stage, progress = self.stage, self.progress
        if stage.sampled:
            self.cluster.say(f"{stage.name}: training on a sampled softmax; validation is exact")
        if not progress.step:
            self.save()
            if stage.judges_start:
                self.validate()
        with Meter(stage.name, progress.step, self.total, self.cluster) as meter:
            while progress.step < self.total and not progress.halted:
                self.step()
                due = progress.step == self.total or stage.validates_at(progress.step, self.total)
                logged = due or progress.step % stage.config.machine.log_every == 0
                meter.update(self.log_window() if logged else "")
                if due:
                    self.validate()
                self.save_if_due()
        if not progress.best:
            raise UserError(f"{stage.name}: no validation score was finite; lower {stage.name}.learning_rate")
        stage.networks.load_state_dict(self.best, strict=False)
        self._tick()
        halted = f", as {progress.halted}" if progress.halted else ""
        return f"{stage.name}: ended after {progress.step} steps{halted}; {stage.conclude(progress)}"

    def step(self) -> None:
        stage, progress, started = self.stage, self.progress, time.monotonic()
        if stage.networks.training != stage.dropout:
            stage.networks.train(stage.dropout)
        left, decay = 1 - progress.step / self.total, stage.settings.decay
        result = self.stepper.step(progress.step, left / decay if left < decay else 1.0)
        progress.step += 1
        progress.skips = 0 if result.finite else progress.skips + 1
        if result.finite:
            self._window.append(result)
            self._busy += time.monotonic() - started
            return
        self.cluster.say(
            f"{stage.name}: skipped step {progress.step}, whose loss or gradient is NaN or infinite"
        )
        if progress.skips >= MAX_SKIPS:
            raise UserError(
                f"{stage.name}: stopped, as the loss was NaN or infinite {MAX_SKIPS} steps in a row. "
                f"The last good checkpoint is kept; try a lower {stage.name}.learning_rate"
            )

    def log_window(self) -> str:
        """Log the means over the steps since the last call, and give the loss for the progress bar."""
        found = defaultdict(list)
        for result in self._window:
            for name, value in result.values.items():
                found[name].append(value)
        means = {name: sum(values) / len(values) for name, values in found.items()}
        if means:
            if "nll" in means:
                means["perplexity"] = perplexity(means.pop("nll"))
            means["tokens_per_second"] = sum(result.tokens for result in self._window) / self._busy
            self._log("train", means)
        self._window, self._busy = [], 0.0
        return f"loss {means['loss']:.3f}" if means else ""

    def validate(self) -> None:
        stage, progress = self.stage, self.progress
        self.stepper.catch_up()
        stage.networks.eval()
        scores = stage.validate(progress.step)
        self._log("valid", scores)
        remark = (
            "best so far"
            if (improved := stage.improves(scores, progress))
            else stage.objection(scores, progress)
        )
        self.cluster.say(
            f"{stage.name}: step {progress.step} of {self.total}, validation {describe(scores)}"
            + (f" ({remark})" if remark else "")
        )
        progress.stalls = 0 if improved else progress.stalls + 1
        if not progress.step:
            progress.start = scores
        if improved:
            progress.best, progress.best_step = scores, progress.step
            for name, parameter in stage.networks.named_parameters():
                if parameter.requires_grad:
                    if name not in self.best:
                        self.best[name] = torch.empty_like(parameter, device="cpu")
                    self.best[name].copy_(parameter.detach())
            if self.output:
                self.output.publish(stage.networks.state_dict() | self.best)
        elif stage.collapsed(scores, progress):
            progress.halted = "the generator collapsed"
        elif 0 < stage.settings.patience <= progress.stalls and progress.step < self.total:
            progress.halted = f"{progress.stalls} validations in a row were no better"

    def save_if_due(self) -> None:
        stopping = self.cluster.any(bool(self.interrupts.received))
        # Weights that have just given a NaN must not displace a good checkpoint.
        due = (stopping or time.monotonic() >= self._next_save) and not self.progress.skips
        saved = due and self.save()
        if stopping:
            place = f"{self.stage.name}, step {self.progress.step}"
            point = "there" if saved else "the last checkpoint"
            self.cluster.say(f"stopped at {place}; the same command resumes from {point}")
            # A launcher ends all the processes as soon as one has gone.
            self.cluster.accelerator.wait_for_everyone()
            self.interrupts.stop()

    def save(self) -> bool:
        started = self._tick()
        parts = {name: optimizer.state() for name, optimizer in self.stepper.optimizers.items()}
        parts |= {
            "weights": self.stage.networks.state_dict(),
            "best": self.best,
            "memory": self.stage.memory(),
        }
        saved = self.output is not None and self.output.save(Checkpoint(self.progress, parts))
        self._plan_save(time.monotonic() - started)
        return saved

    def _plan_save(self, taken: float) -> None:
        """A large model is saved less often, so that saving takes about a fiftieth of the time at most."""
        # The weights, the best ones and Adam's two moments, at about a gigabyte a second.
        size = sum(p.nbytes * (4 if p.requires_grad else 1) for p in self.stage.networks.parameters())
        interval = self.stage.config.machine.checkpoint_seconds
        self._next_save = time.monotonic() + min(max(interval, 50 * max(taken, size / 1e9)), 40 * interval)

    def _log(self, split: str, values: dict[str, float]) -> None:
        self._tick()
        if self.output:
            self.output.log(
                self.stage.name, self.progress.step, split, {"seconds": self.progress.seconds, **values}
            )

    def _tick(self) -> float:
        """Count the time since the last call as training time."""
        before, self._clock = self._clock, time.monotonic()
        self.progress.seconds += self._clock - before
        return self._clock
