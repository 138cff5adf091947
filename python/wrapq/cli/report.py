"""The CSV report, laid out as AMD Quark's: stage times, quantized nodes, and counts per op type."""

import csv
from datetime import datetime
from pathlib import Path

from wrapq.cli.nodes import ROLES, Row, count_rows, counts_by_op
from wrapq.cli.stopwatch import Stopwatch
from wrapq.staging import staged

_FORMULA_STARTS = ("=", "+", "-", "@")
# Where the comma is the decimal mark, a spreadsheet starts a new cell at these.
_OTHER_DELIMITERS = {";", "\t"}


def write_report(path: Path, model: str, watch: Stopwatch, nodes: list[Row]) -> None:
    rows = [
        [f"{model} quantization info", f"{datetime.now():%Y-%m-%d %H:%M:%S}"],
        *_time_rows(watch),
        [],
        ["Node Name", "Op Type", *map(str.title, ROLES)],
        *([node[key] for key in ("name", "op_type", *ROLES)] for node in nodes),
        [],
        *count_rows(counts_by_op(nodes)),
    ]
    # The byte-order mark tells Excel that names are UTF-8.
    with (
        staged(path) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        plain, quoted = csv.writer(file), csv.writer(file, quoting=csv.QUOTE_ALL)
        for row in rows:
            writer = plain if _OTHER_DELIMITERS.isdisjoint("".join(row)) else quoted
            writer.writerow(map(_as_text, row))


def _time_rows(watch: Stopwatch) -> list[list[str]]:
    """A stage's parts come before it."""
    rows = [["quantization stage", "time consumed(s)", "sub stage", "time consumed(s)"]]
    for stage in watch.stages():
        rows += [["", "", f"{stage['name']}: {part}", f"{time:.2f}"] for part, time in stage["parts"].items()]
        rows.append([stage["name"], f"{stage['seconds']:.2f}"])
    return [*rows, ["e2e", f"{watch.seconds():.2f}"]]


def _as_text(cell: str) -> str:
    """Names come from the model's author, and a spreadsheet would run one that reads like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell
