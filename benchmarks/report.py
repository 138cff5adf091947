"""The results' file, and the page and the chart that are drawn from it."""

import json
from pathlib import Path
from statistics import median, quantiles
from typing import Any

HERE = Path(__file__).parent
RESULTS = HERE / "results.json"
PAGE = HERE.parent / "docs" / "speed.md"
CHART = PAGE.with_suffix(".svg")
INTRODUCTION = """# Speed beside the peers

`make bench` draws this page from `benchmarks/results.json`. [Benchmarks](benchmarks.md#speed) has the method, and the
reasons for the shortfalls. A ratio above 1 means that wrapq is faster. Its spread, in brackets, comes from the
quartiles of both times; a job that ran once has none. A goal that is missed is in bold. Pairs are wrapq's figure,
then the other's.
"""
HEADER = (
    "| Job | Input | Beside | Time | Ratio | Goal | Peak MiB | Accuracy |\n|---|---|---|--:|--:|--:|--:|---|"
)


def read() -> dict[str, Any]:
    return json.loads(RESULTS.read_text(encoding="utf-8")) if RESULTS.exists() else {}


def write(results: dict[str, Any]) -> None:
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    # A row on each line, so that a change is easy to read.
    text = json.dumps(rounded, ensure_ascii=False).replace('{"job"', '\n{"job"').replace(", \n", ",\n")
    RESULTS.write_text(text + "\n", encoding="utf-8")


def ratio_of(row: dict[str, Any]) -> float:
    return median(row["theirs"]["seconds"]) / median(row["ours"]["seconds"])


def _spread(row: dict[str, Any]) -> str:
    if min(len(row[side]["seconds"]) for side in ("ours", "theirs")) < 2:
        return ""
    ours, theirs = (quantiles(row[side]["seconds"], method="inclusive") for side in ("ours", "theirs"))
    return f" ({theirs[0] / ours[-1]:.2f} to {theirs[-1] / ours[0]:.2f})"


def _times(row: dict[str, Any]) -> str:
    seconds = [median(row[side]["seconds"]) for side in ("ours", "theirs")]
    unit, factor = next(
        pair for pair in (("s", 1), ("ms", 1e3), ("µs", 1e6)) if min(seconds) * pair[1] >= 0.1
    )
    return "; ".join(f"{float(f'{each * factor:.3g}'):g}" for each in seconds) + f" {unit}"


def line_of(row: dict[str, Any]) -> str:
    def pair(key: str) -> str:
        return "; ".join(str(row[side][key]) for side in ("ours", "theirs") if key in row[side])

    goal = (
        ""
        if row["goal"] is None
        else f"{row['goal']:g}"
        if ratio_of(row) >= row["goal"]
        else f"**{row['goal']:g}**"
    )
    cells = [row["job"], row["input"], row["peer"], _times(row), f"{ratio_of(row):.2f}{_spread(row)}", goal]
    return f"| {' | '.join([*cells, pair('peak_mib'), pair('accuracy')])} |"


def page_of(results: dict[str, Any]) -> str:
    sections = [INTRODUCTION]
    for part in results.values():
        versions = ", ".join(f"{name} {version}" for name, version in part["versions"].items())
        lines = "\n".join(map(line_of, part["rows"]))
        sections.append(
            f"## {part['title'].rstrip('.')}\n\n{part['machine']}; {versions}.\n\n{HEADER}\n{lines}\n"
        )
    return "\n".join(sections)


def draw(results: dict[str, Any]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    write(results)
    PAGE.write_text(page_of(read()), encoding="utf-8")
    rows = [row for part in results.values() for row in part["rows"] if row["headline"]][::-1]
    figure = Figure(figsize=(8, 0.8 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([f"{row['headline']}, beside {row['peer']}" for row in rows], list(map(ratio_of, rows)))
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xlabel("Times as fast")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "wrapq"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})
