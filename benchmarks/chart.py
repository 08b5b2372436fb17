"""Draw the README's chart from the first table of docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

DOCS_ROOT = Path(__file__).resolve().parents[1] / "docs"
LABELS = ("DeepfakeBench's recipe", "insightface script", "OpenCV script", "ffkit", "Decoding alone")


def draw_chart() -> Figure:
    page = (DOCS_ROOT / "benchmarks.md").read_text()
    seconds = [float(re.search(rf"\n\| {label} \| ([\d.]+) \|", page)[1]) for label in LABELS]
    figure = Figure(figsize=(7, 2.3), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6fd0" if label == "ffkit" else "#aab1ba" for label in LABELS]
    axes.bar_label(axes.barh(LABELS, seconds, 0.65, color=colours), fmt="%.2f s", padding=4)
    axes.set_title("CPU time for 32 faces of one FaceForensics++-like video", loc="left", fontsize=11)
    axes.set(xticks=[], xmargin=0.1)
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
    return figure


if __name__ == "__main__":
    rcParams["svg.hashsalt"] = "ffkit"
    draw_chart().savefig(DOCS_ROOT / "extraction-speed.svg", metadata={"Date": None})
