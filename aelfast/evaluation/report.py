"""A comparison as one HTML page, with no script and nothing to fetch.

Users' text reaches the page through the template's escaping only. The plots hold numbers and no names.
"""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib import colormaps, rc_context, ticker
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from aelfast.errors import UserError
from aelfast.evaluation.comparison import Comparison
from aelfast.evaluation.runs import ECHO, RANDOM, REFERENCE
from aelfast.evaluation.scores import LABELS, Scores
from aelfast.evaluation.tables import Table
from aelfast.terminal import printable

SAMPLES = 10

_START = b'<!doctype html>\n<meta name="generator" content="aelfast compare">'
_BARS = ("echo", "repetition", "dist_2", "novelty", "length")
# The references score 1 against themselves, a bar that would dwarf all others.
_BARS_WITHOUT_REFERENCE = ("relevance", "match", "bleu_1", "rouge_l_content")
# What a log's record holds besides the quantities to plot.
_NO_CURVES = ("stage", "step", "split", "time", "seconds", "tokens_per_second")
_MAX_POINTS = 300

# The (step, value) points of one quantity, by (run, split).
Lines = dict[tuple[str, str], list[tuple[float, float]]]


def check_destination(path: Path) -> None:
    """Refuse a `path` that holds anything but an earlier report, or that lies in no folder."""
    if path.is_dir():
        raise UserError(f"{path} is a folder; give --out the name of a file")
    if not path.parent.is_dir():
        raise UserError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_START)) not in (b"", _START):
                raise UserError(f"{path} exists and is not a report of aelfast's; give --out another name")


def write_report(path: Path, comparison: Comparison, tables: Sequence[Table]) -> None:
    palette = [to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]
    colours = dict(zip(comparison.bots, cycle(palette), strict=False))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("aelfast.evaluation", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        trim_blocks=True,
    )
    replies = {name: texts for name, texts in comparison.replies.items() if name not in (RANDOM, ECHO)}
    page = environment.get_template("report.html").render(
        heading=comparison.heading(),
        tables=tables,
        colours=colours,
        bars={
            LABELS[key]: bars
            for key in LABELS
            if key in _BARS + _BARS_WITHOUT_REFERENCE and (bars := _bars(comparison.scores, key))
        },
        stages=_stages({name: bot.run.log() for name, bot in comparison.bots.items()}, colours),
        outcomes={name: bot.run.summary().outcomes for name, bot in comparison.bots.items()},
        samples=[
            (query, {name: texts[row] for name, texts in replies.items()})
            for row, (query, _) in enumerate(comparison.pairs[:SAMPLES])
        ],
    )
    check_destination(path)
    path.write_bytes(_START + b"\n" + page.encode(errors="replace"))


def _bars(systems: Mapping[str, Scores], key: str) -> list[dict[str, Any]]:
    """Each system's bar and interval as (left, width), in percent of a scale that holds 0 and them all."""
    spans = {
        name: np.array([0, value, value - np.nan_to_num(margin), value + np.nan_to_num(margin)])
        for name, scores in systems.items()
        for value, margin in [scores[key]]
        if math.isfinite(value) and (name != REFERENCE or key in _BARS)
    }
    ends = np.concatenate([[0], *spans.values()])
    bars = []
    for name, span in spans.items():
        zero, value, low, high = (100 * (span - ends.min()) / (np.ptp(ends) or 1)).tolist()
        bar, interval = (min(zero, value), abs(value - zero)), (low, high - low)
        bars.append({"name": name, "text": systems[name].cell(key), "bar": bar, "interval": interval})
    return bars


def _stages(
    logs: Mapping[str, Sequence[dict[str, Any]]], colours: Mapping[str, str]
) -> dict[str, dict[str, str]]:
    """For each stage, a plot of each quantity that any run logged in it."""
    stages: dict[str, dict[str, Lines]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for name, records in logs.items():
        for record in records:
            for key in (key for key in record if key not in _NO_CURVES):
                point = record["step"], record[key]
                if all(isinstance(part, int | float) and math.isfinite(part) for part in point):
                    stages[str(record["stage"])][key][name, str(record["split"])].append(point)
    return {
        stage: {
            LABELS.get(key, key.replace("_", " ").capitalize()): _plot(lines, colours, key)
            for key, lines in found.items()
        }
        for stage, found in stages.items()
    }


def _plot(lines: Lines, colours: Mapping[str, str], key: str) -> str:
    """An SVG image, as a data URL."""
    figure = Figure(figsize=(4.4, 2.6), layout="constrained")
    axes = figure.subplots()
    runs = list(dict.fromkeys(name for name, _ in lines))
    for (name, split), points in lines.items():
        # Runs of one seed can have the very same curve, so each is drawn narrower than the one under it.
        scale = 1 + (len(runs) - 1 - runs.index(name)) * min(1, 4 / len(runs))
        parts = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
        steps, values = np.array([part.mean(axis=0) for part in parts]).T
        dots = "o" if split == "valid" or len(points) == 1 else ""
        alpha, width = (1, 1.5) if split == "valid" else (0.5, 1)
        axes.plot(
            steps,
            values,
            color=colours[name],
            marker=dots,
            markersize=1.5 + 1.5 * scale,
            alpha=alpha,
            linewidth=width * scale,
        )
    if key == "perplexity" and axes.dataLim.ymax > 10 * axes.dataLim.ymin > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.set_xlabel("step")
    axes.grid(color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    with rc_context({"svg.hashsalt": "aelfast"}):  # The same comparison gives the same bytes.
        figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
