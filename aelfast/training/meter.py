"""A stage's progress, with the time left: a bar on a terminal, and a line now and then in a log file."""

import time
from typing import Self

from tqdm import tqdm

from aelfast.training.cluster import Cluster

# Seconds until the first line, and between later ones.
FIRST_LINE, BETWEEN_LINES = 10.0, 30.0


class Meter:
    def __init__(self, name: str, step: int, total: int, cluster: Cluster) -> None:
        self.name, self.total, self.cluster = name, total, cluster
        self.step = self._first_step = step
        self._started, self._remark = time.monotonic(), ""
        self._next_line = self._started + FIRST_LINE
        hidden = None if cluster.is_main else True  # None hides the bar unless there is a terminal
        self._bar = tqdm(desc=name, initial=step, total=total, disable=hidden, leave=False, smoothing=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def update(self, remark: str) -> None:
        """Count a step. A `remark` stands until the next one."""
        self.step += 1
        self._remark = remark or self._remark
        self._bar.set_postfix_str(self._remark, refresh=False)
        self._bar.update()
        now = time.monotonic()
        if self._bar.disable and now >= self._next_line and self.step < self.total:
            left = (now - self._started) / (self.step - self._first_step) * (self.total - self.step)
            parts = f"step {self.step} of {self.total}", self._remark, f"{tqdm.format_interval(left)} left"
            self.cluster.say(f"{self.name}: {', '.join(filter(None, parts))}")
            self._next_line = now + BETWEEN_LINES
