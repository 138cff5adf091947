"""Kernels, called from Python."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from harness import Bench, Row, fastest
from torch import Tensor

import wrapq
from wrapq.timing import turns_of

# wrapq's, and then torch's, of which the first is also compiled.
Ways = dict[str, Callable[[], object]]

WIDTH = 1024
GROUP = 64
FEWEST_FOR_GOAL = 100_000
BEYOND_CACHE = 1 << 23


def chains(x: Tensor, scale: Tensor | float, low: int, high: int) -> Ways:
    """Symmetric rounding, which spares torch two passes for the zero point."""
    return {"in-place chain": lambda: (x / scale).round_().clamp_(low, high).mul_(scale)}


def by_rows(x: Tensor, low: int, high: int) -> tuple[Tensor, Ways]:
    scale = x.abs().amax(1, keepdim=True) / high
    flat, zero_point = scale.flatten().float(), torch.zeros(len(x), dtype=torch.int32)
    fused = partial(torch.fake_quantize_per_channel_affine, x, flat, zero_point, 0, low, high)
    return scale, {**chains(x, scale, low, high), "fake_quantize_per_channel": fused}


def int8_per_tensor(x: Tensor) -> Ways:
    scale = x.abs().max() / 127
    return {
        "wrapq": partial(wrapq.fake_quantize, x, "int8", scale),
        **chains(x, scale, -128, 127),
        "fake_quantize_per_tensor": partial(
            torch.fake_quantize_per_tensor_affine, x, float(scale), 0, -128, 127
        ),
    }


def int8_per_channel(x: Tensor) -> Ways:
    scale, ways = by_rows(x, -128, 127)
    return {"wrapq": partial(wrapq.fake_quantize, x, "int8", scale), **ways}


def int4_in_groups(x: Tensor) -> Ways:
    scale, ways = by_rows(x.reshape(-1, GROUP), -8, 7)
    scale = scale.view(len(x), -1)
    return {"wrapq": partial(wrapq.fake_quantize, x, "int4", scale, None, None, GROUP), **ways}


def fp8(x: Tensor) -> Ways:
    scale, e4m3 = x.abs().max() / 448, torch.float8_e4m3fn
    return {
        "wrapq": partial(wrapq.fake_quantize, x, "fp8_e4m3", scale),
        "in-place chain": lambda: (x / scale).clamp_(-448, 448).to(e4m3).to(x.dtype).mul_(scale),
    }


def min_max(x: Tensor) -> Ways:
    return {
        "wrapq": partial(wrapq.min_max, x),
        "aminmax": lambda: x.aminmax(),
        "amin, amax": lambda: (x.amin(), x.amax()),
        "min, max": lambda: (x.min(), x.max()),
    }


def min_max_per_channel(x: Tensor) -> Ways:
    return {
        "wrapq": partial(wrapq.min_max, x, "channel"),
        "aminmax": lambda: x.aminmax(dim=1),
        "amin, amax": lambda: (x.amin(1), x.amax(1)),
    }


def histogram(x: Tensor) -> Ways:
    """Torch's even bins are the customary 2,048, and their range is given to it free."""
    counts = torch.zeros(wrapq.HISTOGRAM_BINS, dtype=torch.int64)
    low, high = map(float, x.aminmax())
    return {"wrapq": partial(wrapq.histogram, x, counts), "histc": lambda: x.float().histc(2048, low, high)}


# With the goal beside eager torch.
JOBS: dict[str, tuple[Callable[[Tensor], Ways], float]] = {
    "Fake-quant int8": (int8_per_tensor, 4),
    "Fake-quant int8, per channel": (int8_per_channel, 4),
    f"Fake-quant int4, groups of {GROUP}": (int4_in_groups, 4),
    "Fake-quant FP8": (fp8, 4),
    "Min/max": (min_max, 3),
    "Min/max, per channel": (min_max_per_channel, 3),
    "Histogram": (histogram, 3),
}
COMPILED = {"Fake-quant int8", "Fake-quant FP8", "Min/max"}


def inputs() -> Iterator[tuple[str, Tensor, set[str]]]:
    """Each with the jobs that it is for."""
    for rows in (1, 100, 1000, 100_000):
        yield f"{rows * WIDTH:,}", torch.randn(rows, WIDTH), set(JOBS)
    x, jobs = torch.randn(1000, 2 * WIDTH), {"Fake-quant int8", "Min/max"}
    yield "1,024,000, bfloat16", x[:500].bfloat16(), jobs
    yield "1,024,000, float16", x[:500].half(), jobs
    yield "1,024,000, transposed", x[:500].t(), jobs
    yield "1,024,000, half of each row", x[:, :WIDTH], jobs


def beside_a_copy(job: str, name: str, x: Tensor, ours: Callable[[], object]) -> Row:
    """Fake-quant moves what a copy into a new tensor does. The rest only read, so they face half of a copy."""
    writes = job.startswith("Fake")
    half = x[: len(x) // 2]
    copy = x.clone if writes else partial(torch.empty_like(half).copy_, half)
    seconds = turns_of({"wrapq": ours, "copy": copy}, 3)
    return Row(job, name, {"seconds": seconds["wrapq"]}, "a copy", {"seconds": seconds["copy"]}, 0.8)


def rows(_bench: Bench) -> Iterator[Row]:
    for name, x, jobs in inputs():
        for job, (ways_for, goal) in JOBS.items():
            if job not in jobs:
                continue
            ways = ways_for(x)
            if x.numel() > BEYOND_CACHE:
                yield beside_a_copy(job, name, x, ways["wrapq"])
                continue
            if job in COMPILED and len(jobs) == len(JOBS):
                ways["compiled"] = torch.compile(list(ways.values())[1], dynamic=False)
            times = {way: {"seconds": seconds} for way, seconds in turns_of(ways, 7).items()}
            ours, compiled = times.pop("wrapq"), times.pop("compiled", None)
            headline = job if (job, name) == ("Fake-quant int8", "1,024,000") else None
            least = goal if x.numel() >= FEWEST_FOR_GOAL else 1
            yield Row(job, name, ours, "eager torch", fastest(times)[1], least, headline)
            if compiled:
                yield Row(job, name, ours, "torch.compile", compiled, 1)
