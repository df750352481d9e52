"""The README's chart. Its rows are the benchmarks that `-m headline` selects."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

# A star marks the work that is partly in 8 bits.
HEADLINES = {
    "test_packed_rollout[64 rows, V=150000, H=200, D=300]": "Soft rollout, packed tables*",
    "test_rollout[64 rows, V=150000, H=200, D=300]": "Soft rollout",
    "test_embedding[64 rows, V=150000, H=200, D=300]": "Approximate embedding",
    "test_loss[1024 rows, V=150000, H=200, D=300]": "Vocabulary loss*",
    "test_top_10[320 rows, V=150000, H=200, D=300]": "Top 10",
    "test_sample[320 rows, V=150000, H=200, D=300]": "Sampling",
    "test_gru[128 rows of 30 steps, 300 to 200]": "GRU",
    "test_beam_5[64 rows, V=150000, H=200, D=300]": "Beam search*",
    "test_step[MLE, 128 pairs]": "Whole MLE step*",
    "test_step[gan-ael-paper, 64 pairs]": "Whole adversarial step*",
}


def draw(rows: Mapping[str, Mapping[str, Any]], processor: str, chart: Path) -> None:
    from matplotlib.figure import Figure  # A machine that only runs the benchmarks needs no matplotlib.

    found = {label: rows[name] for name, label in HEADLINES.items()}
    figure = Figure(figsize=(7, 3.7), layout="constrained")
    axes, first = figure.subplots(), next(iter(found.values()))
    bars = axes.barh(list(found), [info["speedup"] for info in found.values()], color="#3b6ea5")
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="white", linewidth=1)
    axes.margins(x=0.08)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        "Times the fastest stock PyTorch (* partly in 8 bits)\n"
        f"{processor}, {first['instruction_set']}, {first['threads']} threads, {first['dtype']}"
    )
    figure.savefig(chart, metadata={"Date": None})
