"""Times wrapq's CPU kernels beside the ways to do the same in eager torch."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import wrapq
from wrapq.timing import interleaved

Ways = dict[str, Callable[[], object]]

WIDTH = 1024
GROUP = 64
# 64 KiB to 4 MiB of float32, which stay in cache, and 64 MiB.
ROWS = [16, 96, 256, 1024, 16384]
BEYOND_CACHE = 1 << 23


def chains(x: Tensor, scale: Tensor | float, low: int, high: int) -> Ways:
    """Symmetric rounding, which spares torch two passes for the zero point."""
    buffer = torch.empty_like(x)
    return {
        "op chain": lambda: (x / scale).round().clamp(low, high) * scale,
        "in-place chain": lambda: (x / scale).round_().clamp_(low, high).mul_(scale),
        "chain into a kept buffer": lambda: (
            torch.div(x, scale, out=buffer).round_().clamp_(low, high).mul_(scale)
        ),
    }


def by_rows(x: Tensor, low: int, high: int) -> tuple[Tensor, Ways]:
    scale = x.abs().amax(1, keepdim=True) / high
    flat, zero_point = scale.flatten(), torch.zeros(len(x), dtype=torch.int32)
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
    scale, ways = by_rows(x.view(-1, GROUP), -8, 7)
    scale = scale.view(len(x), -1)
    return {"wrapq": partial(wrapq.fake_quantize, x, "int4", scale, None, None, GROUP), **ways}


def fp8(x: Tensor) -> Ways:
    scale, e4m3 = x.abs().max() / 448, torch.float8_e4m3fn
    buffer, codes = torch.empty_like(x), torch.empty_like(x, dtype=e4m3)
    return {
        "wrapq": partial(wrapq.fake_quantize, x, "fp8_e4m3", scale),
        "op chain": lambda: (x / scale).clamp(-448, 448).to(e4m3).float() * scale,
        "in-place chain": lambda: (x / scale).clamp_(-448, 448).to(e4m3).float().mul_(scale),
        "chain into a kept buffer": lambda: buffer.copy_(
            codes.copy_(torch.div(x, scale, out=buffer).clamp_(-448, 448))
        ).mul_(scale),
    }


def min_max(x: Tensor) -> Ways:
    return {
        "wrapq": partial(wrapq.min_max, x),
        "aminmax": x.aminmax,
        "amin, amax": lambda: (x.amin(), x.amax()),
        "min, max": lambda: (x.min(), x.max()),
    }


def min_max_per_channel(x: Tensor) -> Ways:
    return {
        "wrapq": partial(wrapq.min_max, x, "channel"),
        "aminmax": partial(x.aminmax, dim=1),
        "amin, amax": lambda: (x.amin(1), x.amax(1)),
    }


def histogram(x: Tensor) -> Ways:
    """Torch's even bins are the customary 2,048, and their range is given to it free."""
    counts = torch.zeros(wrapq.HISTOGRAM_BINS, dtype=torch.int64)
    low, high = map(float, x.aminmax())
    flat = x.flatten()
    return {
        "wrapq": partial(wrapq.histogram, x, counts),
        "histc": partial(torch.histc, x, 2048, low, high),
        "histogram": partial(torch.histogram, x, 2048, range=(low, high)),
        "bincount of even bins": lambda: (flat - low).mul_(2047 / (high - low)).int().bincount(),
        "bincount of top bits": lambda: (flat.view(torch.int32) >> 16).add_(1 << 15).bincount(),
    }


JOBS: dict[str, Callable[[Tensor], Ways]] = {
    "fake-quant int8, per tensor": int8_per_tensor,
    "fake-quant int8, per channel": int8_per_channel,
    f"fake-quant int4, groups of {GROUP}": int4_in_groups,
    "fake-quant FP8 E4M3": fp8,
    "min/max, per tensor": min_max,
    "min/max, per channel": min_max_per_channel,
    "histogram": histogram,
    "histogram after ReLU": lambda x: histogram(x.relu()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    torch.set_num_threads(parser.parse_args().threads)
    print(
        f"float32, torch {torch.__version__}, {torch.ops.wrapq.cpu_isa()}, {torch.get_num_threads()} threads\n"
    )
    print("| Job | Elements | wrapq, µs | Best torch, µs | Best torch way | Ratio |")
    print("|---|--:|--:|--:|---|--:|")
    torch.manual_seed(0)
    tensors = [torch.randn(rows, WIDTH) for rows in ROWS]
    for job, ways in JOBS.items():
        for x in tensors:
            seconds = interleaved(ways(x), rounds=3 if x.numel() > BEYOND_CACHE else 11)
            ours = seconds.pop("wrapq")
            way, best = min(seconds.items(), key=lambda item: item[1])
            print(
                f"| {job} | {x.numel():,} | {ours * 1e6:,.1f} | {best * 1e6:,.1f} | {way} | {best / ours:.1f}x |"
            )


if __name__ == "__main__":
    main()
