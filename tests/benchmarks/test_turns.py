"""Processes that share the benchmarks. Locks belong to open files, so threads stand in for them."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.turns import Turns


def test_each_row_is_timed_once_while_nothing_else_runs(tmp_path):
    busy, timed = set(), []

    def work(name):
        busy.add(name)
        time.sleep(0.002)
        others = busy - {name}
        busy.remove(name)
        return others

    def process(name):
        turns = Turns(tmp_path)
        with turns.machine, turns.queue:
            for row in filter(turns.claim, map(str, range(20))):
                work(name)
                with turns.alone():
                    timed.append((int(row), work(name)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(process, range(4)))
    assert sorted(timed) == [(row, set()) for row in range(20)]
