"""The method of timing, on a clock that only the work moves."""

import pytest
import torch

from aelfast.doctor import timing
from aelfast.doctor.timing import Race, race

CPU = torch.device("cpu")


def test_a_rival_that_slows_down_in_turns_keeps_its_time_alone(clock):
    result = race(clock.work("ours", 0.02), {"eager": clock.work("eager", 0.05, after_another=0.05)}, CPU)
    assert result.rival_rounds[1:] == pytest.approx([0.1] * (len(result.rival_rounds) - 1))
    assert result.speedup == pytest.approx(2.5)
    assert result.spread == pytest.approx((2.5, 2.5))


def test_a_rival_that_speeds_up_in_turns_keeps_that_time(clock):
    result = race(clock.work("ours", 0.02), {"eager": clock.work("eager", 0.05, after_another=-0.02)}, CPU)
    assert result.speedup == pytest.approx(1.5)


def test_our_time_is_the_one_in_turns(clock):
    result = race(clock.work("ours", 0.02, after_another=0.02), {"eager": clock.work("eager", 0.06)}, CPU)
    assert result.speedup == pytest.approx(1.5)


@pytest.mark.parametrize("scale", [1e-5, 1e-2, 10])
def test_compiling_counts_against_neither_side(clock, scale):
    rivals = {
        "eager": clock.work("eager", 3 * scale),
        "compiled": clock.work("compiled", 2 * scale, first=60),
    }
    result = race(clock.work("ours", scale, first=60), rivals, CPU)
    assert (result.rival, result.speedup) == ("compiled", pytest.approx(2))
    assert max(result.our_rounds) == pytest.approx(scale)
    assert timing.FEWEST_ROUNDS <= len(result.our_rounds) <= timing.MOST_ROUNDS
    assert clock.calls[-10:] == ["compiled", "ours"] * 5


def test_the_spread_is_of_the_rounds_ratios():
    result = Race("eager", {"eager": 9.0}, [1.0] * 5, [5.0, 1.0, 3.0, 2.0, 4.0])
    assert (result.speedup, result.spread) == (3, (2, 4))


def test_a_gpu_is_timed_for_the_work_that_the_call_queues(clock, monkeypatch):
    queue = [7.0]

    def synchronize(device):
        assert device == torch.device("cuda:1")
        clock.now += sum(queue)
        queue.clear()

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert timing.seconds(lambda: queue.append(2.0), torch.device("cuda:1")) == 2
