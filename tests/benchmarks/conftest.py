import pytest

from aelfast.doctor import timing


class Clock:
    """Stands still, but for the work that it makes."""

    def __init__(self):
        self.now, self.calls = 0.0, []

    def work(self, name, cost, *, first=0.0, after_another=0.0):
        """Work that takes `cost` seconds, and more on its first call or when other work ran last."""

        def work():
            self.now += cost + first * (name not in self.calls) + after_another * (self.calls[-1:] != [name])
            self.calls.append(name)

        return work


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock
