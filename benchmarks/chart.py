"""`python -m benchmarks.chart RECORD.json CHART.svg` draws a record's headline ratios."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

# The start of a benchmark's name, and its label.
HEADLINES = {
    "test_packed_rollout_on_trained_tables": "Soft rollout, packed tables",
    "test_rollout[64 rows": "Soft rollout",
    "test_embedding[64 rows, V=150000": "Approximate embedding",
    "test_loss[1024 rows, V=150000": "Vocabulary loss",
    "test_top_10[320 rows": "Top-10",
    "test_sample[320 rows": "Sampling",
    "test_gru[128 rows of 30 steps, 300 to 200]": "GRU",
    "test_attention_decoder[32 rows": "Attention decoder",
    "test_beam_5[64 rows": "Beam search",
    "test_step[MLE": "Whole MLE step",
    "test_step[gan-ael-paper": "Whole adversarial step",
    "test_step[adver-regs": "Whole Adver-REGS step",
}


def main(record: Path, chart: Path) -> None:
    content = json.loads(record.read_text())
    found = {
        label: entry["extra_info"]
        for start, label in HEADLINES.items()
        for entry in content["benchmarks"]
        if entry["name"].startswith(start)
    }
    figure = Figure(figsize=(7, 3.9), layout="constrained")
    axes, first = figure.subplots(), next(iter(found.values()))
    bars = axes.barh(list(found), [info["speedup"] for info in found.values()], color="#3b6ea5")
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="white", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    hardware = content["machine_info"]["cpu"]["brand_raw"] if first["device"] == "cpu" else first["device"]
    axes.set_xlabel(f"Times the fastest stock PyTorch ({hardware}, {first['dtype']})")
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
