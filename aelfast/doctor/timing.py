"""Times our code against the fastest of its rivals, for `aelfast doctor` and the benchmarks."""

from collections.abc import Callable, Mapping
from statistics import median, quantiles
from time import perf_counter
from typing import NamedTuple

import torch

Work = Callable[[], object]

FEWEST_ROUNDS, MOST_ROUNDS = 5, 200


def seconds(work: Work, device: torch.device) -> float:
    """One call, with all that it queues on `device` and nothing that was queued before."""
    synchronise = torch.get_device_module(device).synchronize
    synchronise(device)
    start = perf_counter()
    work()
    synchronise(device)
    return perf_counter() - start


def alone(work: Work, device: torch.device, budget: float = 0.4) -> float:
    """The median of about `budget` seconds of calls, after an untimed one that may compile."""
    work()
    times = [seconds(work, device)]
    while sum(times) < budget and len(times) < MOST_ROUNDS:
        times.append(seconds(work, device))
    return median(times)


class Race(NamedTuple):
    """Times in seconds."""

    rival: str  # The fastest.
    trials: Mapping[str, float]  # Each rival's median alone.
    our_rounds: list[float]
    rival_rounds: list[float]

    @property
    def ours(self) -> float:
        return median(self.our_rounds)

    @property
    def theirs(self) -> float:
        """Taking turns can slow a rival down, through the caches or the heap. That is not our gain."""
        return min(self.trials[self.rival], median(self.rival_rounds))

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours

    @property
    def spread(self) -> tuple[float, float]:
        """The quartiles of the rounds' own ratios, scaled so that their median is the speedup."""
        ratios = [theirs / ours for theirs, ours in zip(self.rival_rounds, self.our_rounds, strict=True)]
        low, middle, high = quantiles(ratios, method="inclusive")
        return self.speedup * low / middle, self.speedup * high / middle


def race(ours: Work, rivals: Mapping[str, Work], device: torch.device, budget: float = 4.0) -> Race:
    """Times each rival alone, then the fastest in turns with `ours` for about `budget` seconds."""
    trials = {name: alone(work, device, budget / 10) for name, work in rivals.items()}
    best = min(trials, key=trials.__getitem__)
    fitting = int(budget / (trials[best] + alone(ours, device, budget / 10)))
    rounds = max(FEWEST_ROUNDS, min(MOST_ROUNDS, fitting))
    # The trial of a slow rival is a single call, so the fastest gets a second, longer one.
    again = median(seconds(rivals[best], device) for _ in range(rounds // 2 + 1))
    trials[best] = min(trials[best], again)
    result = Race(best, trials, [], [])
    for _ in range(rounds):
        result.rival_rounds.append(seconds(rivals[best], device))
        result.our_rounds.append(seconds(ours, device))
    return result
