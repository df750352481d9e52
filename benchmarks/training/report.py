"""A record as a table, and as the README's plot of perplexity against time."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.table import markdown

Result = Mapping[str, Any]
HEADINGS = "Corpus", "Output layer", "CPU seconds", "MB", "Validation", "Test", "Rare words", "Times sooner"


def _title(result: Result) -> str:
    return f"V={result['ours'][0]['words']:,}, {result['ours'][0]['steps']:,} steps"


def _row(corpus: str, label: str, runs: list[Result], remark: str = "") -> tuple[str, ...]:
    styles = {"seconds": ".0f", "megabytes": ",.0f", "valid": ".1f", "test": ".1f", "rare": ",.0f"}
    cells = (
        " / ".join(format(run[key], style) for run in runs if key in run) for key, style in styles.items()
    )
    return corpus, label, *cells, remark


def _lead(ratio: float, target: float) -> str:
    return f"**{ratio:.1f}** (target {target:g}{', missed' if ratio < target else ''})"


def _rows(result: Result) -> Iterator[tuple[str, ...]]:
    ours, released, adaptive = result["ours"], result["released"], result["adaptive"]
    ratio = mean(run["seconds"] for run in released) / mean(run["seconds"] for run in ours)
    yield _row(_title(result), "Full softmax", released)
    yield _row("", "**Sampled softmax**", ours, _lead(ratio, result["targets"][0]))
    yield _row("", "Adaptive softmax", [adaptive])
    for run in [*result["shorter"], ours[0]]:
        if run["valid"] <= adaptive["valid"]:
            lead = _lead(adaptive["seconds"] / run["seconds"], result["targets"][1])
            yield _row("", f"**Sampled softmax**, {run['steps']:,} steps", [run], lead)
            return
    yield _row("", "Sampled softmax", [], "never reaches the adaptive one's perplexity")


def lines(record: Result) -> Iterator[str]:
    return markdown(HEADINGS, (row for result in record["corpora"].values() for row in _rows(result)))


def draw(record: Result, chart: Path) -> None:
    from matplotlib.figure import Figure  # A machine that only runs the benchmarks needs no matplotlib.

    figure, results = Figure(figsize=(7, 3.2), layout="constrained"), list(record["corpora"].values())
    for axes, result in zip(figure.subplots(1, len(results), squeeze=False)[0], results, strict=True):
        ours = [(run["seconds"], run["valid"]) for run in [*result["shorter"], result["ours"][0]]]
        axes.plot(*zip(*ours, strict=True), "o-", color="#3b6ea5", label="aelfast (a whole run each)")
        axes.plot(*zip(*result["adaptive"]["curve"], strict=True), color="#d9822b", label="Adaptive softmax")
        # Its validations are evenly spaced. The log's own clock is not CPU time.
        full = result["released"][0]
        times = [full["seconds"] * (index + 1) / len(full["curve"]) for index in range(len(full["curve"]))]
        axes.plot(times, [score for _, score in full["curve"]], color="#777777", label="Full softmax")
        axes.set(xscale="log", xlabel="CPU seconds", title=_title(result))
        axes.set_ylim(0.95 * ours[-1][1], 1.6 * ours[-1][1])
        axes.set_xticks(ticks := [10, 30, 100, 300], map(str, ticks))
        axes.xaxis.set_minor_formatter("")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Validation perplexity")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(chart, metadata={"Date": None})
