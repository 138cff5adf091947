"""The CUDA kernels beside a copy of the tensor, eager torch and torch.compile."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from gpu_timing import print_header, print_row, seconds_of
from torch import Tensor

import wrapq

WIDTH = 4096
GROUP = 64
# Ten or more times an H100's cache, and then a size where launches decide.
INPUTS = [(torch.float32, 65536), (torch.bfloat16, 65536), (torch.bfloat16, 256)]


@dataclass
class Job:
    ours: Callable[[], object]
    # The first is also compiled.
    in_torch: list[Callable[[], object]]
    # How often the tensor's bytes must pass, at the least. A copy's pass twice.
    passes: int


def fake_quantize(x: Tensor, format: str = "int8", **slicing: Any) -> Job:
    """Torch gets symmetric rounding in the tensor's own type, which spares it passes but is less exact."""
    spec, kind = wrapq.Spec(format, **slicing), wrapq.Format(format)
    scaling = wrapq.scaling_for(wrapq.slice_range(x, spec), spec)
    view = x.view(-1, GROUP) if spec.group_size else x
    scale = (scaling.scale.view(-1, 1) if spec.group_size else scaling.scale).to(x.dtype)
    low, high = kind.lowest, kind.highest
    ways: list[Callable[[], object]] = [lambda: (view / scale).round_().clamp_(low, high).mul_(scale)]
    if not kind.is_integer:
        ways = [lambda: (view / scale).clamp_(low, high).to(torch.float8_e4m3fn).to(x.dtype).mul_(scale)]
    elif not slicing:
        ways.append(partial(torch.fake_quantize_per_tensor_affine, x, float(scale), 0, int(low), int(high)))
    return Job(partial(wrapq.fake_quantize, x, spec, scaling), ways, 2)


def min_max(x: Tensor, along: int | None = None, **slicing: Any) -> Job:
    view = x.view(-1, GROUP) if "group_size" in slicing else x
    return Job(partial(wrapq.slice_range, x, wrapq.Spec(**slicing)), [lambda: view.aminmax(dim=along)], 1)


def histogram(x: Tensor) -> Job:
    """Torch's even bins are the customary 2,048, and their range is given to it free."""
    counts = torch.zeros(wrapq.HISTOGRAM_BINS, dtype=torch.int64, device=x.device)
    low, high = map(float, x.aminmax())
    return Job(partial(wrapq.histogram, x, counts), [lambda: x.float().histc(2048, low, high)], 1)


def observer(x: Tensor, name: str) -> Job:
    """All that a calibrating quantizer does. Torch only reads the tensor, and keeps no state."""
    ways: list[Callable[[], object]] = [lambda: x.aminmax()]
    if name != "minmax":
        count = histogram(x).in_torch[0]
        ways = [lambda: (x.aminmax(), count())]
    return Job(partial(wrapq.Quantizer("x", wrapq.Spec(observer=name)).observe, x), ways, 1)


JOBS: dict[str, Callable[[Tensor], Job]] = {
    "fake-quant int8, per tensor": fake_quantize,
    "fake-quant int8, after ReLU": lambda x: fake_quantize(x.relu()),
    "fake-quant int8, per row": partial(fake_quantize, granularity="token"),
    "fake-quant int8, per column": partial(fake_quantize, granularity="channel", axis=1),
    f"fake-quant int4, groups of {GROUP}": partial(fake_quantize, format="int4", group_size=GROUP),
    "fake-quant FP8 E4M3": partial(fake_quantize, format="fp8_e4m3"),
    "min/max, per tensor": min_max,
    "min/max, per row": partial(min_max, along=1, granularity="token"),
    "min/max, per column": partial(min_max, along=0, granularity="channel", axis=1),
    f"min/max, groups of {GROUP}": partial(min_max, along=1, group_size=GROUP),
    "histogram": histogram,
    "histogram, after ReLU": lambda x: histogram(x.relu()),
    "observer `minmax`": partial(observer, name="minmax"),
    "observer `percentile`": partial(observer, name="percentile"),
}


def measure(name: str, x: Tensor, with_compiler: bool) -> None:
    job = JOBS[name](x)
    ways = {"wrapq": job.ours, "copy": partial(torch.empty_like(x).copy_, x)}
    eager = {f"eager {index}": way for index, way in enumerate(job.in_torch)}
    if with_compiler:
        torch.compiler.reset()
        ways["compiled"] = torch.compile(job.in_torch[0], dynamic=False)
    seconds = seconds_of(ways | eager, calls=10, rounds=5)
    ours = seconds["wrapq"]
    print_row(
        name,
        f"{ours * 1e6:,.0f}",
        f"{job.passes * x.nbytes / ours / 1e9:,.0f}",
        f"{job.passes / 2 * seconds['copy'] / ours:.0%}",
        f"{min(seconds[way] for way in eager) / ours:.1f}x",
        f"{seconds['compiled'] / ours:.2f}x" if with_compiler else "",
    )


def report(with_compiler: bool) -> None:
    for dtype, rows in INPUTS:
        x = torch.randn(rows, WIDTH, device="cuda", dtype=dtype)
        title = f"{rows:,} x {WIDTH:,}, {str(dtype).removeprefix('torch.')}"
        print_header(title, "µs", "GB/s", "Of a copy's", "Beside eager", "Beside compiled")
        for name in JOBS:
            measure(name, x, with_compiler)
