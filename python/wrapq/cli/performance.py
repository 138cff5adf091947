"""Size and speed beside float, as subcommands measure and print them."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wrapq import hub
from wrapq.data.inputs import Feed

_BATCHES_TO_CHOOSE_FROM = 8


def size_of(files: Iterable[hub.Source]) -> int:
    return sum(Path(file).stat().st_size for file in files)


def timing_batch(batches: Iterable[Feed]) -> Feed:
    """The largest of the first few. A text's first line may be a heading, whose time is all overhead."""
    first = itertools.islice(batches, _BATCHES_TO_CHOOSE_FROM)
    return max(first, key=lambda batch: sum(tensor.numel() for tensor in batch.values()))


def size_line(size: int, float_size: int) -> str:
    return f"Size:  {bytes_text(size)}, {size / float_size:.0%} of float's {bytes_text(float_size)}."


def speed_line(speed: dict[str, Any]) -> str:
    name, shape = next(iter(speed["shapes"].items()))
    return (
        f"Speed: {speed['speedup']:.2f}x float's, {_time_text(speed['quantized_ms'])} against "
        f"{_time_text(speed['float_ms'])} for {name} {shape} on {speed['provider']}."
    )


def samples_text(data: dict[str, Any]) -> str:
    source = data["source"] or "the model's own text"
    return f"{data['samples']} sample{'s' * (data['samples'] > 1)} of {source}"


def bytes_text(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _time_text(milliseconds: float) -> str:
    return f"{milliseconds:.{1 if milliseconds >= 10 else 3}f} ms"
