"""What `wrapq quantize` prints for people."""

from collections import Counter
from typing import Any

from wrapq.cli.nodes import count_rows
from wrapq.cli.performance import bytes_text, samples_text, size_line, speed_line

_MOST_REASONS = 5


def summary(result: dict[str, Any]) -> str:
    verdict = result["verdict"]
    paragraphs = [
        _overview(result),
        _node_lines(result) if result["nodes"] else [],
        [result["steps"]["text"]] if result["steps"]["notes"] else [],
        [verdict["text"]] if verdict else [],
        _performance(result) + [f"No {what}: {why}." for what, why in result["not_measured"].items()],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _overview(result: dict[str, Any]) -> list[str]:
    recipe, calibration = result["recipe"], result["calibration"]
    lines = [f"Quantized {result['model']} to {recipe['preset']} for {recipe['target']}."]
    if calibration is None:
        lines.append("The recipe needs no calibration.")
    else:
        lines.append(f"Calibrated on {samples_text(calibration)}.")
    if result["search"] is not None:
        lines.append(result["search"])
    if result["resumed"]:
        lines.append(f"Resumed an earlier run, which had finished {result['resumed']} groups of layers.")
    lines.append(
        f"Wrote {' and '.join(result['files'])} ({bytes_text(result['bytes'])}) in {result['seconds']:.1f} s."
    )
    if result["saved"] is not None:
        lines.append(f"Saved a checkpoint in {result['saved']}.")
    if result["report"] is not None:
        lines.append(f"Wrote a report to {result['report']}.")
    return lines


def _node_lines(result: dict[str, Any]) -> list[str]:
    rows = count_rows(result["op_types"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    reasons = Counter(node["float_reason"] for node in result["nodes"] if node["float_reason"])
    for reason, number in reasons.most_common(_MOST_REASONS):
        lines.append(f"Left in float, {number} node{'s' * (number > 1)}: {reason}")
    if len(reasons) > _MOST_REASONS:
        lines.append(f"--json has {len(reasons) - _MOST_REASONS} more reasons.")
    return lines


def _performance(result: dict[str, Any]) -> list[str]:
    size = [size_line(result["bytes"], result["float_bytes"])] if result["float_bytes"] else []
    return size + ([speed_line(result["speed"])] if result["speed"] else [])
