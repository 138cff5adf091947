"""The ops agree with slow formulas, for any strides, types and granularities, and on several threads."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import slow_ops
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import wrapq

ops = torch.ops.wrapq
quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
GRANULARITIES = ["tensor", "channel", "token", "group"]
formats = st.sampled_from(slow_ops.INTEGERS) | st.sampled_from([*slow_ops.FP8_TYPES, "fp4_e2m1"])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@dataclass
class Sliced:
    x: torch.Tensor
    granularity: str = "tensor"
    axis: int = 0
    group_size: int = 0

    def slices(self):
        return slow_ops.slice_numbers(self.x.shape, self.granularity, self.axis, self.group_size)

    def scaling(self, format):
        return slow_ops.random_scaling(format, self.slices()[1], torch.Generator().manual_seed(1))


@st.composite
def views(draw, dtypes=DTYPES, spoilers=()):
    """Normal values and a few `spoilers`, with the axes in any order, and gaps, offsets and repeats."""
    shape = draw(st.lists(st.integers(1, 5), max_size=3))
    shape.insert(draw(st.integers(0, len(shape))), draw(st.integers(1, 70)))
    steps = [draw(st.sampled_from([1, 1, 1, 2, 0])) for _ in shape]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    stored = [max(size * step, 1) for size, step in zip(shape, steps, strict=True)]
    memory = torch.randn(math.prod(stored) + 1, generator=generator).to(draw(st.sampled_from(dtypes)))
    for value in draw(st.lists(st.sampled_from(spoilers), max_size=4)) if spoilers else []:
        place = torch.randint(len(memory), (), generator=generator)
        memory[place] = torch.finfo(memory.dtype).min if value == "lowest" else value
    x = memory[1:].view(stored)[tuple(slice(None, None, step or 1) for step in steps)].expand(shape)
    return x.permute(draw(st.permutations(range(len(shape)))))


@st.composite
def sliced_views(draw, **options):
    x = draw(views(**options))
    granularity = draw(st.sampled_from(GRANULARITIES))
    group_size = draw(st.integers(1, x.shape[-1] + 1)) if granularity == "group" else 0
    return Sliced(x, granularity, draw(st.integers(-x.dim(), x.dim() - 1)), group_size)


def check_rounding(case, format):
    scale, zero_point = case.scaling(format)
    expected = slow_ops.fake_quantize(case.x, format, scale, zero_point, case.slices()[0])
    arguments = (format, scale, zero_point, None, case.group_size)
    assert_same(ops.fake_quantize(case.x, *arguments), expected)
    assert_same(ops.dequantize(ops.quantize(case.x, *arguments), *arguments, case.x.dtype), expected)


def check_min_max(case):
    actual = ops.min_max(case.x, case.granularity, case.axis, case.group_size)
    assert_same(list(actual), slow_ops.min_max(case.x, *case.slices()))


def check_histogram(x):
    bins = x.float().numpy().flatten().view(np.uint32) >> 16
    counts = torch.arange(1 << 16)
    ops.histogram(x, counts)
    assert np.array_equal(counts - torch.arange(1 << 16), np.bincount(bins, minlength=1 << 16))


def check_packing(x, bits, is_signed):
    codes = ops.quantize(x, f"{'' if is_signed else 'u'}int{bits}", torch.tensor(2.0 ** (1 - bits)))
    onnx_type = getattr(TensorProto, f"{'' if is_signed else 'U'}INT{bits}")
    stored = numpy_helper.from_array(codes.numpy().astype(helper.tensor_dtype_to_np_dtype(onnx_type)))
    packed = ops.pack(codes, bits)
    assert packed.numpy().tobytes() == stored.raw_data
    assert_same(ops.unpack(packed, bits, is_signed, codes.shape), codes)


@quick
@given(sliced_views(spoilers=[0.0, math.inf, "lowest"]), formats)
def test_rounding(case, format):
    check_rounding(case, format)


@quick
@given(views(), st.data())
def test_a_scale_may_broadcast_along_any_axes(x, data):
    shape = [data.draw(st.sampled_from([size, 1])) for size in x.shape[data.draw(st.integers(0, x.dim())) :]]
    scale, zero_point = slow_ops.random_scaling("uint8", shape[::-1], torch.Generator().manual_seed(0))
    scale, zero_point = (values.permute(list(range(len(shape)))[::-1]) for values in (scale, zero_point))
    expected = slow_ops.nearest(x.float() / scale, "uint8", zero_point) * scale
    assert_same(ops.fake_quantize(x, "uint8", scale, zero_point), expected.to(x.dtype))


def test_a_scale_with_fewer_columns_implies_groups():
    case = Sliced(torch.randn(3, 32, generator=torch.Generator().manual_seed(0)), "group", group_size=8)
    scaling = case.scaling("int4")
    expected = slow_ops.fake_quantize(case.x, "int4", *scaling, case.slices()[0])
    assert_same(ops.fake_quantize(case.x, "int4", *scaling), expected)


def test_nf4_rounds_to_the_quantiles_of_a_normal_distribution():
    x, scale, levels = torch.linspace(-3, 3, 1001), torch.tensor(2.0), slow_ops.levels("nf4")
    codes = (x[:, None] / scale - levels).abs().argmin(1)
    assert_same(ops.quantize(x, "nf4", scale), codes.to(torch.uint8))
    for values in ops.fake_quantize(x, "nf4", scale), ops.dequantize(codes.to(torch.uint8), "nf4", scale):
        torch.testing.assert_close(values, levels[codes].float() * scale, rtol=0, atol=1e-6)


@pytest.mark.parametrize("format", ["int8", "uint4", "fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "nf4"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fake_quantize_keeps_nan(format, dtype):
    x = torch.tensor([math.nan, 1.0] * 21, dtype=dtype)
    assert_same(ops.fake_quantize(x, format, torch.tensor(1.0)), x)


@quick
@given(sliced_views(spoilers=[math.inf, -math.inf, "lowest"]))
def test_min_max_leaves_out_mask_values(case):
    check_min_max(case)


@pytest.mark.parametrize("nan", [math.nan, -math.nan], ids=["nan", "-nan"])
def test_nan_spoils_both_bounds_of_its_slice_only(nan):
    low, high = ops.min_max(torch.tensor([[1, nan, 3], [4, 5, 6]]), "token")
    assert_same(torch.cat([low, high], 1), torch.tensor([[math.nan, math.nan], [4, 6]]))


@quick
@given(views(spoilers=[0.0, -0.0, math.inf, "lowest"]), st.booleans())
def test_histogram_adds_to_the_counts(x, rectified):
    check_histogram(x.relu() if rectified else x)


@quick
@given(views(), st.sampled_from([2, 4]), st.booleans())
def test_packing_is_onnxs(x, bits, is_signed):
    check_packing(x, bits, is_signed)


@quick
@given(sliced_views(), formats)
def test_power_of_two_scales_are_the_least_that_cover_the_range(case, format):
    axis = case.axis if case.granularity == "channel" else None
    slicing = {"granularity": case.granularity, "axis": axis, "group_size": case.group_size}
    spec = wrapq.Spec(format, symmetric=True, power_of_two=True, **slicing)
    scale = wrapq.scaling_for(wrapq.slice_range(case.x, spec), spec).scale
    peak = slow_ops.min_max(case.x.abs(), *case.slices())[1]
    reach = scale * float(slow_ops.levels(format.removeprefix("u"))[-1])
    assert (torch.frexp(scale).mantissa == 0.5).all()
    # The logarithm is taken in float32, so a peak may stand out by a few last places.
    assert (peak <= reach * (1 + 1e-5)).all()
    assert (peak > reach / 2).all()


@quick
@given(sliced_views(dtypes=[torch.float32]), formats)
def test_gradients_are_those_of_a_detached_rounding_error(case, format):
    scale, zero_point = case.scaling(format)
    inputs = case.x.requires_grad_(), scale.requires_grad_()
    numbers, grid = case.slices()[0], slow_ops.levels(format)
    step, zero = scale.flatten()[numbers].double(), zero_point.flatten()[numbers]
    quotient = case.x / step
    exact = (case.x / step.float()).detach()
    rounded = slow_ops.nearest(exact, format, zero)
    code = exact.round() + zero if format in slow_ops.INTEGERS else exact
    inside = (code >= grid[0]) & (code <= grid[-1])
    slow = torch.where(inside, quotient + (rounded - quotient).detach(), rounded)
    upstream = torch.randn(case.x.shape, generator=torch.Generator().manual_seed(2))
    expected = torch.autograd.grad(slow * step, inputs, upstream.double())
    y = ops.fake_quantize(case.x, format, scale, zero_point, None, case.group_size)
    actual = torch.autograd.grad(y, inputs, upstream)
    torch.testing.assert_close(actual[0], expected[0])
    # Float32 holds a quotient, and so its rounding error, only this well.
    noise = 1e-6 * float((upstream * exact).abs().sum())
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-5, atol=noise)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_gradient_stops_where_values_are_clipped(dtype):
    x = torch.tensor([-9, -8.25, 0.25, 7.25, 7.75], dtype=dtype, requires_grad=True)
    scale = torch.ones(5, requires_grad=True)
    ops.fake_quantize(x, "int4", scale).sum().backward()
    assert_same(x.grad, torch.tensor([0, 1, 1, 1, 0], dtype=dtype))
    assert scale.grad.tolist() == [-8, 0.25, -0.25, -0.25, 7]


def test_tensors_without_elements_or_axes():
    empty, scale, counts = torch.empty(2, 0), torch.tensor(0.5), torch.zeros(1 << 16, dtype=torch.int64)
    assert_same(ops.fake_quantize(empty, "int8", scale), empty)
    assert [bound.tolist() for bound in ops.min_max(empty, "token")] == [[[math.inf]] * 2, [[-math.inf]] * 2]
    ops.histogram(empty, counts)
    assert not counts.any()
    assert ops.unpack(ops.pack(empty.to(torch.int8), 4), 4, True, [2, 0]).shape == (2, 0)
    assert_same(ops.fake_quantize(torch.tensor(1.3), "int8", scale), torch.tensor(1.5))
    assert [bound.item() for bound in ops.min_max(scale)] == [0.5, 0.5]


@pytest.fixture
def large():
    """Enough for three threads in every kernel. Their shares end within rows and groups."""
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield torch.randn(2, 401, 1003, generator=torch.Generator().manual_seed(0))
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "slicing",
    [("tensor",), ("channel", 0), ("channel", 1), ("channel", 2), ("token",), ("group", 0, 48)],
    ids=str,
)
def test_slices_on_several_threads(large, slicing):
    for x in large[:, :61], large[:, :61].bfloat16().transpose(1, 2):
        check_rounding(Sliced(x, *slicing), "uint8")
        check_min_max(Sliced(x, *slicing))


def test_histogram_and_packing_on_several_threads(large):
    check_histogram(large.relu())
    check_histogram(large.half())
    check_packing(large, 2, True)
    check_packing(large.flatten()[1:], 4, False)
