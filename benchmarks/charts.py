"""Draws the charts in docs/ from the recorded results: python -m benchmarks.charts"""

import json
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "linear_attention.json"
CHART = ROOT / "docs" / "speed.svg"
LOSS_RESULTS, LOSS_CHART = RESULTS.with_name("fp8_loss.json"), CHART.with_name("fp8-loss.svg")

OPS = {"kda": "KDA", "gla": "GLA", "gdn": "Gated DeltaNet", "simple_gla": "simple GLA"}
# Mosaic is what `implementation=None` runs at this shape on an H100.
LIBRARIES = {
    "mosaic": ("lax-linear", "#0072b2"),
    "jla": ("jax-linear-attention", "#e69f00"),
    "fla": ("flash-linear-attention", "#999999"),
}
STYLE = {
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "speed",  # ids are random without it
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
}


def speed_chart(record: dict[str, Any]) -> Figure:
    """Forward + backward at the `train` shape. The background is opaque, so that it reads on a dark page too."""
    rows = [row for row in record["results"] if row["shape"] == "train" and not row["variant"]]
    times = {(row["implementation"], row["op"]): row["total_ms"] for row in rows}
    figure = Figure(figsize=(7.2, 2.9), facecolor="white", layout="constrained")
    axes, places, width = figure.subplots(), np.arange(len(OPS)), 0.27
    for index, (implementation, (name, colour)) in enumerate(LIBRARIES.items()):
        heights = [times[implementation, op] for op in OPS]
        bars = axes.bar(places + (index - 1) * width, heights, 0.94 * width, label=name, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.set(xticks=places, xticklabels=OPS.values(), yticks=[])
    axes.tick_params(length=0, pad=5)
    axes.margins(x=0.02, y=0.16)
    axes.legend(frameon=False, loc="upper right")
    figure.suptitle("Forward + backward in milliseconds (lower is better)", fontweight="bold", fontsize=11)
    axes.set_title(f"{record['device']}; 8 × 4,096 tokens, 16 heads of 128, bfloat16", fontsize=9, color="#555555")
    return figure


def loss_chart(record: dict[str, Any]) -> Figure:
    """The held-out losses of `benchmarks.fp8_loss`."""
    figure = Figure(figsize=(7.2, 2.9), facecolor="white", layout="constrained")
    axes = figure.subplots()
    for run, dashes in zip(record["results"], ("-", "--"), strict=False):
        label = f"{run['precision']}: {run['bits_per_byte']:.3f}"
        axes.plot([*map(int, run["curve"])], [*run["curve"].values()], dashes, label=label)
    axes.set(xlabel="step", ylabel="held-out bits per byte")
    axes.legend(frameon=False)
    axes.set_title(f"{record['device']}; {record['results'][0]['parameters']:,} parameters", fontsize=9)
    return figure


def main() -> None:
    with matplotlib.style.context(["default", STYLE]):
        for draw, results, chart in (speed_chart, RESULTS, CHART), (loss_chart, LOSS_RESULTS, LOSS_CHART):
            figure = draw(json.loads(results.read_text(encoding="utf-8")))
            figure.savefig(chart, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))


if __name__ == "__main__":
    main()
