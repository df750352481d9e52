"""What the benchmarks record, and how it reaches the docs. Nothing here reads a real clock."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from aelfast import kernels
from aelfast.doctor import conditions
from benchmarks import chart, harness, publish, survey, table, test_eole
from benchmarks.inputs import Shape

CPU = torch.device("cpu")


def test_a_contest_records_its_outcome_and_what_it_ran_on(clock):
    benchmark = SimpleNamespace(extra_info={}, pedantic=lambda work: None)
    rivals = {"eager": clock.work("eager", 0.9), "chunks": clock.work("chunks", 0.3, after_another=0.3)}
    contest = harness.Contest(benchmark, CPU, torch.float32, with_plain=True)
    contest(clock.work("ours", 0.2), rivals, target=2, gpu_target=3, plain=clock.work("plain", 1))
    info = json.loads(json.dumps(benchmark.extra_info))
    assert (info["dtype"], info["threads"]) == ("float32", torch.get_num_threads())
    assert info["versions"]["torch"] == torch.__version__
    assert (info["instruction_set"] or "plain") in info["back_end"]
    row = list(table.lines([("test_loss[3 rows]", info)]))[-1]
    assert row.startswith("| loss: 3 rows | 200 | **1.50** (1.50–1.50) | 2 missed | chunks | 5.0 |")


def test_the_survey_times_winners_and_losers_alike(clock, monkeypatch):
    def races(shape, dtype):
        for name, ours, theirs in (("wins", 0.011, 0.022), ("loses", 0.022, 0.011)):
            rivals = {"eager": clock.work(f"stock {name}", theirs)}
            yield name, lambda work: work, clock.work(f"ours {name}", ours), rivals

    monkeypatch.setattr(survey, "races", races)
    records = survey.measure([Shape(1)], torch.float32)
    wins, loses = (records[name][str(Shape(1))] for name in ("wins", "loses"))
    assert wins["rounds"] == loses["rounds"]
    assert sum(name.endswith("wins") for name in clock.calls) == len(clock.calls) / 2
    assert list(survey.summary({"float32": records}))[2:] == [
        "| wins | 2.0 (2.00–2.00) |",
        "| loses | 0.5 (0.50–0.50) |",
        "",
        f"- 0.50 at 22.00 ms: loses; {Shape(1)}; float32",
    ]


def test_a_trainers_first_steps_are_not_timed():
    sizes = torch.arange(1.0, test_eole.STEPS + 1)
    costs = 2 * sizes
    costs[: test_eole.SPAN] += 100
    assert test_eole.spans(costs.cumsum(0).tolist(), sizes.tolist()) == [2] * test_eole.SPANS


@pytest.mark.skipif(not conditions.GLIBC, reason="the heap is glibc's")
def test_freed_memory_stays_with_the_process_and_with_its_children():
    check = (
        "import resource\n"
        "bytearray(64 << 20)\n"
        "before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt\n"
        "bytearray(64 << 20)\n"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, flush=True)\n"
    )
    program = (
        f"import subprocess, sys; from aelfast.doctor import conditions\n{check}"
        f"conditions.arrange()\n{check}subprocess.run([sys.executable, '-c', {check!r}])"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=publish.ROOT)
    ordinary, own, child = map(int, output.split())
    assert max(own, child) < 16 < ordinary


@pytest.mark.skipif(not (conditions.GLIBC and kernels.HAS_NATIVE), reason="needs glibc and the C++ kernels")
def test_scratch_that_the_kernels_kept_counts_as_our_memory():
    def work():
        kernels.native.binding.workspace(torch.empty(5_000_000, device="meta")).zero_()

    work()
    assert harness.peak_megabytes(work, CPU) == pytest.approx(20, abs=4)


def test_a_row_is_published_from_the_newest_record_that_has_it(tmp_path):
    for name, day, rows in (("a", 2, "xy"), ("b", 3, "y"), ("c", 1, "x")):
        entries = [{"name": row, "extra_info": {"from": name}} for row in rows]
        (tmp_path / f"{name}.json").write_text(
            json.dumps({"datetime": f"2027-01-0{day}", "benchmarks": entries})
        )
    found = [source.rows for source in publish.sources(tmp_path)]
    assert found == [{"y": {"from": "b"}}, {"x": {"from": "a"}}]


def test_the_docs_hold_the_records_figures():
    page, found = publish.PAGE.read_text(encoding="utf-8"), list(publish.sources(publish.AVX512))
    assert page == publish.rewritten(page), "run python -m benchmarks.publish"
    drawn = publish.PAGE.with_name("speed.svg").read_text(encoding="utf-8")
    rows = {name: info for source in found for name, info in source.rows.items()}
    for name in chart.HEADLINES:
        assert f"{rows[name]['speedup']:.1f}×" in drawn
