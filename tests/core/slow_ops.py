"""Slow, obvious versions of the ops: a format is a sorted list of its values, and rounding is a search."""

import math
from functools import cache

import torch

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 17)]
FP8_TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
FP4_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def nf4_levels():
    """Quantiles of a normal distribution, as the QLoRA paper builds them, to float32's precision or so."""
    top = 1 - (1 / 30 + 1 / 32) / 2
    above, below = (torch.special.ndtri(torch.linspace(top, 0.5, n, dtype=torch.double)[:-1]) for n in (9, 8))
    return torch.cat([-below, torch.zeros(1), above.flip(0)]) / above[0]


@cache
def levels(format):
    """Every finite value in order, as float64."""
    if format == "nf4":
        return nf4_levels()
    if format == "fp4_e2m1":
        return torch.tensor(sorted({sign * m for sign in (1, -1) for m in FP4_MAGNITUDES})).double()
    if format in FP8_TYPES:
        values = torch.arange(256, dtype=torch.uint8).view(FP8_TYPES[format]).double()
        return values[values.isfinite()].unique()
    count = 2 ** int(format.split("int")[1])
    return torch.arange(count).double() - (0 if format.startswith("u") else count // 2)


def nearest(quotient, format, zero_point):
    """The format's value, less the zero point. A tie goes to the one an even number of steps from zero."""
    grid = levels(format)
    wanted = quotient.double().contiguous()
    if format in INTEGERS:
        return ((wanted.round() + zero_point).clamp(grid[0], grid[-1]) - zero_point).float()
    wanted = wanted.clamp(grid[0], grid[-1])
    upper = torch.searchsorted(grid, wanted).clamp(1, len(grid) - 1)
    down, up = wanted - grid[upper - 1], grid[upper] - wanted
    upper_is_even = (upper - len(grid) // 2) % 2 == 0
    return torch.where((up < down) | (up == down) & upper_is_even, grid[upper], grid[upper - 1]).float()


def slice_numbers(shape, granularity, axis=0, group_size=0):
    """For each element the index of its scale, and the shape of the scales."""
    if granularity == "tensor":
        scales = []
    elif granularity == "channel":
        scales = [size if i == axis % len(shape) else 1 for i, size in enumerate(shape)]
    else:
        scales = [*shape[:-1], 1 if granularity == "token" else math.ceil(shape[-1] / group_size)]
    numbers = torch.arange(math.prod(scales)).reshape(scales)
    if granularity == "group":
        numbers = numbers[..., torch.arange(shape[-1]) // group_size]
    return numbers.expand(shape), scales


def fake_quantize(x, format, scale, zero_point, numbers):
    scale, zero_point = scale.flatten()[numbers], zero_point.flatten()[numbers]
    return (nearest(x.float() / scale, format, zero_point) * scale).to(x.dtype)


def min_max(x, numbers, shape):
    real = x > torch.finfo(x.dtype).min
    values, numbers = x[real].float(), numbers[real]
    return [
        torch.full([math.prod(shape)], start).scatter_reduce(0, numbers, values, reduction).reshape(shape)
        for start, reduction in ((math.inf, "amin"), (-math.inf, "amax"))
    ]


def random_scaling(format, shape, generator):
    """Scales under which a normal variable is sometimes clipped, and any zero points that the format has."""
    grid = levels(format)
    scale = (torch.rand(shape, generator=generator) + 0.5) * float(4 / (grid[-1] - grid[0]))
    low, high = (int(grid[0]), int(grid[-1])) if format in INTEGERS else (0, 0)
    return scale, torch.randint(low, high + 1, shape, generator=generator, dtype=torch.int32)
