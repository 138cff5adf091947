"""The result for people: as text for a terminal, and as Markdown for a pull request."""

import re
from collections.abc import Callable
from typing import Any

from wrapq.cli.performance import bytes_text, samples_text

Result = dict[str, Any]
# Keeps text that comes from a file from being read as anything else.
Quote = Callable[[str], str]

_HEADINGS = ["", "Mode", "File", "Status", "Size", "Of float", "SQNR"]
_ROUGH_SQNR_DB = 10


def as_text(result: Result) -> str:
    paragraphs = []
    for source in _shown(result):
        rows = [_row(variant, source, _plain) for variant in source["variants"]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        paragraphs.append([_title(source, _plain), *(f"  {line}" for line in table + _notes(source, _plain))])
    paragraphs.append(_ending(result, _plain))
    if result["usage"] is not None:
        paragraphs.append([result["usage"]])
    return "\n\n".join("\n".join(lines) for lines in paragraphs)


def as_markdown(result: Result) -> str:
    paragraphs = [["## Transformers.js variants"]]
    for source in _shown(result):
        paragraphs.append([f"### {_title(source, _code)}"])
        if rows := [_row(variant, source, _cell) for variant in source["variants"]]:
            table = [_HEADINGS, ["---"] * 4 + ["---:"] * 3, *rows]
            paragraphs.append([f"| {' | '.join(row)} |" for row in table])
        paragraphs.append([f"- {note}" for note in _notes(source, _code)])
    paragraphs += [[line] for line in _ending(result, _code)]
    if result["usage"] is not None:
        paragraphs.append([result["usage"]])
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def _plain(text: str) -> str:
    """One line, without the control characters that a terminal would obey."""
    line = " ".join(text.split())
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def _code(text: str) -> str:
    """Only a code span is safe from links, HTML, mentions and emoji alike."""
    line = _plain(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _cell(text: str) -> str:
    """A table is cut into cells before its code spans are read."""
    return _code(text).replace("|", r"\|")


def _mark(passed: bool) -> str:
    return "✅" if passed else "❌"


def _shown(result: Result) -> list[Result]:
    return [source for source in result["sources"] if source["skipped"] is None]


def _title(source: Result, quote: Quote) -> str:
    facts = [bytes_text(source["bytes"])] if source["bytes"] else []
    facts += ["slimmed"] * source["slimmed"]
    title = f"{_mark(source['passed'])} {quote(source['name'])}"
    return f"{title} ({', '.join(facts)})" if facts else title


def _row(variant: Result, source: Result, quote: Quote) -> list[str]:
    size = variant["bytes"]
    return [
        _mark(variant["passed"]),
        variant["mode"],
        quote(variant["name"]),
        variant["status"] + ", old file kept" * variant["kept"],
        "" if size is None else bytes_text(size),
        "" if size is None else f"{size / source['bytes']:.0%}",
        _error_text(variant),
    ]


def _error_text(variant: Result) -> str:
    if variant["exact"]:
        return "exact"
    if variant["sqnr_db"] is not None:
        return f"{variant['sqnr_db']:.1f} dB"
    if variant["agreement"] is not None:
        return f"{variant['agreement']:.0%} of labels agree"
    return "not compared" if variant["passed"] else ""


def _notes(source: Result, quote: Quote) -> list[str]:
    notes = [] if source["reason"] is None else [f"No variants: {quote(source['reason'])}"]
    failures: dict[str, list[str]] = {}
    for variant in source["variants"]:
        if variant["reason"] is not None:
            failures.setdefault(variant["reason"], []).append(variant["mode"])
    notes += [f"{', '.join(modes)} failed: {quote(reason)}" for reason, modes in failures.items()]
    measured = [one for one in source["variants"] if one["passed"] and one["sqnr_db"] is not None]
    if rough := [one["mode"] for one in measured if one["sqnr_db"] < _ROUGH_SQNR_DB]:
        notes.append(f"Far from float, so try them on your own task: {', '.join(rough)}.")
    alone = [
        f"{one['mode']} {sqnr:.1f} dB" for one in measured if (sqnr := one["weights_sqnr_db"]) is not None
    ]
    if alone:
        notes.append(f"Rounded activations cause that at 8 bits. The weights alone give: {', '.join(alone)}.")
    if counts := [f"{one['clamped']} in {one['mode']}" for one in source["variants"] if one["clamped"]]:
        notes.append(f"Constants clamped to float16's range: {', '.join(counts)}.")
    if source["calibration"] is not None:
        notes.append(f"Calibrated on {quote(samples_text(source['calibration']))}.")
    if source["trials"]:
        notes.append(f"Run on {_trials_text(source['trials'], quote)}.")
    return notes + [quote(remark) for remark in source["remarks"]]


def _trials_text(trials: list[Result], quote: Quote) -> str:
    kinds = dict.fromkeys("made-up inputs" if trial["made_up"] else "the data" for trial in trials)
    situations = dict.fromkeys(trial["situation"] for trial in trials)
    ways = [f"with {quote(situation)}" if situation else "without a past" for situation in situations]
    return " and ".join(kinds) + (f", {' and '.join(ways)}" if any(situations) else "")


def _ending(result: Result, quote: Quote) -> list[str]:
    skipped: dict[str, list[str]] = {}
    for source in result["sources"]:
        if source["skipped"] is not None:
            skipped.setdefault(source["skipped"], []).append(quote(source["name"]))
    lines = [f"Not quantized again ({quote(why)}): {', '.join(names)}." for why, names in skipped.items()]
    if result["files"]:
        lines.append(f"Also wrote {', '.join(map(quote, result['files']))}.")
    variants = [variant for source in result["sources"] for variant in source["variants"]]
    count = f"{sum(variant['passed'] for variant in variants)} of {len(variants)}"
    runtimes = " and ".join(result["runtimes"])
    return [*lines, f"{_mark(result['passed'])} {count} files passed in ONNX Runtime {runtimes}."]
