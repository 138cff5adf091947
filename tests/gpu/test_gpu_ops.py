"""Each op gives on the GPU the bits that it gives on the CPU."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from gpu_checks import FLOATS, assert_same_bits, never_waiting
from hard_models import normal
from torch import Tensor

import wrapq

FORMATS = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 3, 4, 8, 12, 16)),
    *("fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "nf4"),
]
SLICINGS: list[dict[str, Any]] = [
    {"granularity": "tensor"},
    {"granularity": "token"},
    *({"granularity": "channel", "axis": axis} for axis in range(3)),
    *({"granularity": "group", "group_size": size} for size in (1, 3, 16, 24, 128)),
]
VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "dense": lambda x: x,
    "odd sizes": lambda x: x[:, :7, :131].contiguous(),
    "unaligned": lambda x: x.flatten()[1 : 1 + x[1:].numel()].view_as(x[1:]),
    "transposed": lambda x: x.transpose(1, 2),
    "permuted": lambda x: x.permute(2, 0, 1),
    "gaps": lambda x: x[::2, 1:, ::3],
    "repeats": lambda x: x[:, :1].expand(-1, 5, -1),
    "one element": lambda x: x[:1, :1, :1],
    "empty": lambda x: x[:, :0],
}


def with_odd_values(x: Tensor) -> Tensor:
    limits = torch.finfo(x.dtype)
    odd = [torch.nan, torch.inf, -torch.inf, 0.0, -0.0, limits.min, limits.max, limits.tiny / 4]
    x = x.clone()
    x.view(-1)[37::1009][: len(odd)] = torch.tensor(odd, dtype=x.dtype)
    return x


def check_rounding(x: Tensor, on_gpu: Tensor, spec: wrapq.Spec, scaling: wrapq.Scaling) -> None:
    options = {"axis": None, "group_size": spec.group_size}
    host = (spec.format, scaling.scale, scaling.zero_point)
    rounded, codes = wrapq.fake_quantize(x, *host, **options), wrapq.quantize_tensor(x, *host, **options)
    values = wrapq.dequantize_tensor(codes, *host, **options, dtype=x.dtype)
    for given in (host, (spec.format, scaling.scale.cuda(), scaling.zero_point.cuda())):
        assert_same_bits(wrapq.fake_quantize(on_gpu, *given, **options), rounded)
        found = wrapq.quantize_tensor(on_gpu, *given, **options)
        assert_same_bits(found, codes)
        assert_same_bits(wrapq.dequantize_tensor(found, *given, **options, dtype=x.dtype), values)


def check_statistics(x: Tensor, on_gpu: Tensor) -> None:
    for slicing in SLICINGS:
        for found, expected in zip(
            wrapq.min_max(on_gpu, **slicing), wrapq.min_max(x, **slicing), strict=True
        ):
            assert_same_bits(found, expected)
    # The bin of a NaN is a processor's own choice, once it has been widened from a half type.
    known = [side.masked_fill(side.isnan(), 0) if x.isnan().any() else side for side in (on_gpu, x)]
    counts = [torch.arange(wrapq.HISTOGRAM_BINS, device=side.device) for side in known]
    for side, total in zip(known, counts, strict=True):
        wrapq.histogram(side, total)
    assert_same_bits(*counts)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_rounding_at_every_granularity_and_stride(format: str, dtype: torch.dtype) -> None:
    clean = normal(5, 8, 256).to(dtype)
    x = with_odd_values(clean)
    on_gpu = x.cuda()
    for slicing in SLICINGS:
        spec = wrapq.Spec(format, **slicing)
        for view in VIEWS.values():
            scaling = wrapq.scaling_for(wrapq.slice_range(view(clean) * 0.9, spec), spec)
            check_rounding(view(x), view(on_gpu), spec, scaling)


@pytest.mark.parametrize("format", FORMATS)
def test_rounding_of_any_bit_pattern(format: str) -> None:
    """Half types have few enough values to try all, which includes the ties."""
    halves = torch.arange(-(1 << 15), 1 << 15).short()
    words = torch.randint(-(1 << 31), 1 << 31, (1 << 18,), generator=torch.Generator().manual_seed(0)).int()
    spec = wrapq.Spec(format)
    zero_point = torch.tensor(int(wrapq.Format(format).is_integer), dtype=torch.int32)
    for x in (halves.view(torch.float16), halves.view(torch.bfloat16), words.view(torch.float32)):
        for scale in (1.0, 0.0371, -1.7, 1e-39, 3e30):
            check_rounding(x, x.cuda(), spec, wrapq.Scaling(torch.tensor(scale), zero_point))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_statistics_at_every_stride(view: str, dtype: torch.dtype) -> None:
    clean = normal(5, 8, 256).to(dtype)
    zeros = clean * 0
    for x in (clean, with_odd_values(clean), zeros, clean.masked_fill(clean < 1, -torch.inf), clean * 1e-7):
        check_statistics(VIEWS[view](x), VIEWS[view](x.cuda()))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 300_001), (3, 2000, 1024), (70, 5000, 3), (4100, 1, 4104)], ids=str)
def test_statistics_that_many_threads_share(shape: tuple[int, ...], dtype: torch.dtype) -> None:
    x = normal(*shape).to(dtype)
    check_statistics(x, x.cuda())


@pytest.mark.parametrize("format", FORMATS)
def test_scales_from_a_range(format: str) -> None:
    low, high = -normal(64, 50).exp(), normal(64, 50, seed=1).exp()
    for options in ({}, {"group_size": 32}, {"power_of_two": True}):
        spec = wrapq.Spec(format, **options)
        found, expected = (
            wrapq.scaling_for((low.cuda(), high.cuda()), spec),
            wrapq.scaling_for((low, high), spec),
        )
        assert_same_bits(found.scale, expected.scale)
        assert_same_bits(found.zero_point, expected.zero_point)


@pytest.mark.parametrize("format", ["int2", "uint2", "int4", "uint4"])
def test_packing(format: str) -> None:
    kind = wrapq.Format(format)
    codes = wrapq.quantize_tensor(normal(5, 8, 256) + 1, format, 0.3)
    for view in VIEWS.values():
        packed = wrapq.pack_codes(view(codes.cuda()), kind.bits)
        assert_same_bits(packed, wrapq.pack_codes(view(codes), kind.bits))
        assert_same_bits(
            wrapq.unpack_codes(packed, kind.bits, kind.is_signed, view(codes).shape), view(codes)
        )


@pytest.mark.parametrize("slicing", SLICINGS, ids=str)
def test_gradients(slicing: dict[str, Any]) -> None:
    x, spec = normal(5, 8, 256), wrapq.Spec("uint4", **slicing)
    scaling = wrapq.scaling_for(wrapq.slice_range(x * 0.8, spec), spec)

    def gradients(device: str) -> tuple[Tensor, ...]:
        inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in (x, scaling.scale)]
        rounded = wrapq.fake_quantize(
            inputs[0], "uint4", inputs[1], scaling.zero_point, None, spec.group_size
        )
        return torch.autograd.grad(rounded, inputs, normal(*x.shape, seed=1).to(device))

    found, expected = gradients("cuda"), gradients("cpu")
    assert_same_bits(found[0], expected[0])
    torch.testing.assert_close(found[1].cpu(), expected[1], rtol=1e-4, atol=1e-3)


def test_ops_join_the_current_stream_and_do_not_wait() -> None:
    x, scale, stream = normal(512, 512), torch.tensor(0.02), torch.cuda.Stream()
    source, late = x.cuda(), torch.zeros(512, 512, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), never_waiting():
        torch.cuda._sleep(100_000_000)
        late.copy_(source)
        rounded, bounds = wrapq.fake_quantize(late, "int8", scale), wrapq.min_max(late)
    stream.synchronize()
    assert_same_bits(rounded, wrapq.fake_quantize(x, "int8", scale))
    assert_same_bits(bounds.high, x.max())


def test_scales_on_the_host_are_checked() -> None:
    with pytest.raises(wrapq.Error, match="finite and not zero"):
        wrapq.fake_quantize(torch.ones(3, device="cuda"), "int8", torch.tensor(0.0))


def test_more_elements_than_32_bits_count() -> None:
    """The tensor is one tile over and over but for its last, so the CPU needs to do only two."""
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB on the GPU")
    tiles, rows, width = 4100, 256, 4104
    pair = normal(2, rows, width).bfloat16() * torch.tensor([1, 2]).view(2, 1, 1)

    def tiled(two: Tensor) -> Tensor:
        whole = two[:1].cuda().repeat(tiles, 1, 1)
        whole[-1] = two[-1]
        return whole

    def check(found: Tensor, two: Tensor) -> None:
        assert_same_bits(found[-2:], two)
        assert all(torch.equal(part, found[:1].expand_as(part)) for part in found[:-1].split(256))

    x = tiled(pair)
    assert x.numel() > 1 << 32
    for slicing in (SLICINGS[0], SLICINGS[1], SLICINGS[3], SLICINGS[4], SLICINGS[-1], {"group_size": 100}):
        spec = wrapq.Spec("int4", **slicing)
        bounds, expected = wrapq.slice_range(x, spec), wrapq.slice_range(pair, spec)
        for found, two in zip(bounds, expected, strict=True):
            (assert_same_bits if found.shape == two.shape else check)(found, two)
        rounded = wrapq.fake_quantize(x, spec, wrapq.scaling_for(bounds, spec))
        check(rounded, wrapq.fake_quantize(pair, spec, wrapq.scaling_for(expected, spec)))
        del rounded

    packed = wrapq.pack_codes(wrapq.quantize_tensor(x, "int4", 0.5), 4)
    check(wrapq.unpack_codes(packed, 4, True, x.shape), wrapq.quantize_tensor(pair, "int4", 0.5))

    counts = torch.zeros(2, wrapq.HISTOGRAM_BINS, dtype=torch.long)
    total = counts[0].cuda()
    for values, into in ((x, total), *zip(pair, counts, strict=True)):
        wrapq.histogram(values, into)
    assert_same_bits(total, counts[0] * (tiles - 1) + counts[1])
