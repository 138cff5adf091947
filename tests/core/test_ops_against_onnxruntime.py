"""Rounding equals QuantizeLinear and DequantizeLinear bit for bit, on each instruction set.

The instruction set is chosen once in a process, so this file also runs as a program, once for each.
"""

import itertools
import math
import os
import subprocess
import sys
from functools import cache

import pytest
import slow_ops
import torch

import wrapq

ISAS = ["baseline", "avx2", "avx512"]
ONNX_TYPES = {
    **{f"{u}int{bits}": f"{u.upper()}INT{bits}" for u in ("", "u") for bits in (2, 4, 8, 16)},
    "fp8_e4m3": "FLOAT8E4M3FN",
    "fp8_e5m2": "FLOAT8E5M2",
    "fp4_e2m1": "FLOAT4E2M1",
}
# (granularity, axis, group size). No size of the tensor is a multiple of a vector or of a group.
SLICINGS = [
    ("tensor", 0, 0),
    *(("channel", axis, 0) for axis in range(3)),
    ("group", 2, 16),
    ("group", 2, 64),
]
SHAPE = (5, 37, 131)
EXTREMES = [0.0, 1e-45, 1e-38, 3e9, 1e30, 3.4e38, math.inf]


def awkward_case(format, granularity, axis, group_size):
    """Values on the grid and halfway between, past its ends too, with their float neighbours, and extremes."""
    generator = torch.Generator().manual_seed(0)
    numbers, shape = slow_ops.slice_numbers(SHAPE, granularity, axis, group_size)
    scale, zero_point = slow_ops.random_scaling(format, shape, generator)
    # Under a power of two every tie is exact. Under other scales a product with the reciprocal would show.
    scale.view(-1)[1::2] = scale.view(-1)[1::2].log2().round().exp2()
    if format in slow_ops.INTEGERS:
        zero_point.view(-1)[::2] |= 1
    grid = slow_ops.levels(format)
    grid = torch.cat([2 * grid[:1] - grid[1], grid, 2 * grid[-1:] - grid[-2]])
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2]).sort().values
    picks = torch.randint(len(points), SHAPE, generator=generator)
    picks[:, ::4] = picks[:, ::4] % 12 - 6  # the ends, which 16 bits would seldom draw
    x = (points[picks] - zero_point.flatten()[numbers]).float() * scale.flatten()[numbers]
    side = torch.randint(-1, 2, SHAPE, generator=generator)
    x = torch.where(side == 0, x, x.nextafter(side * math.inf))
    extremes = torch.tensor([sign * value for value in EXTREMES for sign in (1, -1)]).repeat(20)
    x.view(-1)[torch.randperm(x.numel(), generator=generator)[: len(extremes)]] = extremes
    if granularity == "channel":
        scale, zero_point = scale.flatten(), zero_point.flatten()
    return x, format, scale, zero_point, None if granularity == "tensor" else axis, group_size


@cache
def cases():
    return {(name, each): awkward_case(name, *each) for name, each in itertools.product(ONNX_TYPES, SLICINGS)}


def onnx_model(x, format, scale, zero_point, axis, group_size):
    """Gives the codes' own values, since NumPy lacks most of their types, and the dequantized ones."""
    from onnx import TensorProto, helper, numpy_helper

    code_type = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, ONNX_TYPES[format]))
    constants = {
        "scale": scale.numpy(),
        "zero": zero_point.numpy().astype(code_type),
        "one": torch.ones(()).numpy(),
    }
    slicing = {} if axis is None else {"axis": axis, "block_size": group_size}
    graph = helper.make_graph(
        [
            helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **slicing),
            helper.make_node("DequantizeLinear", ["q", "one"], ["codes"]),
            helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"], **slicing),
        ],
        "rounding",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name in ("codes", "y")],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    opset = 25 if format.endswith("int2") else 23 if format == "fp4_e2m1" else 21
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])


@cache
def onnx_results(format, slicing):
    import onnxruntime
    from onnx.reference import ReferenceEvaluator

    case = cases()[format, slicing]
    model = onnx_model(*case)
    if format == "fp4_e2m1":
        # ONNX Runtime has no CPU kernel for it.
        session = ReferenceEvaluator(model)
    else:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [torch.from_numpy(result) for result in session.run(None, {"x": case[0].numpy()})]


def wrapq_results(x, format, *scaling):
    codes = wrapq.quantize_tensor(x, format, *scaling)
    fp4_values = torch.tensor([sign * value for sign in (1.0, -1.0) for value in slow_ops.FP4_MAGNITUDES])
    return {
        "quantize": fp4_values[codes.long()] if format == "fp4_e2m1" else codes.float(),
        "dequantize": wrapq.dequantize_tensor(codes, format, *scaling),
        "fake_quantize": wrapq.fake_quantize(x, format, *scaling),
    }


@pytest.fixture(scope="module", params=ISAS)
def results(request, tmp_path_factory):
    isa = request.param
    if isa == torch.ops.wrapq.cpu_isa():
        return {key: wrapq_results(*case) for key, case in cases().items()}
    path = tmp_path_factory.mktemp(isa) / "tensors.pt"
    torch.save(cases(), path)
    environment = os.environ | {"WRAPQ_CPU_ISA": isa}
    run = subprocess.run([sys.executable, __file__, path], env=environment, capture_output=True, text=True)
    if isa != "baseline" and f"this CPU has no instruction set '{isa}'" in run.stderr:
        pytest.skip(f"this CPU lacks {isa}")
    assert (run.returncode, run.stdout.strip()) == (0, isa), run.stderr
    return torch.load(path)


@pytest.mark.parametrize("format", ONNX_TYPES)
def test_rounding_is_onnxs(results, format):
    for slicing in SLICINGS:
        x = cases()[format, slicing][0]
        codes, values = onnx_results(format, slicing)
        for op, expected in {"quantize": codes, "dequantize": values, "fake_quantize": values}.items():
            actual = results[format, slicing][op]
            if format == "fp4_e2m1":
                # The reference evaluator adds the zero point in floats, which turns -0 into +0.
                actual, expected = (side.where(x != 0, side.abs()) for side in (actual, expected))
            wrong = actual.view(torch.int32) != expected.view(torch.int32)
            assert not wrong.any(), f"{op} {slicing}: {x[wrong]} gave {actual[wrong]}, not {expected[wrong]}"


if __name__ == "__main__":
    print(torch.ops.wrapq.cpu_isa())
    torch.save({key: wrapq_results(*case) for key, case in torch.load(sys.argv[1]).items()}, sys.argv[1])
