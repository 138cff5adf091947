"""NVFP4 and MX: their values against torchao's, and their files in ONNX's reference evaluator."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from graphs import mlp, saved
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx_files import assert_same, export
from torch import nn
from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import wrapq

MX_TYPES = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn}


def spread(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()


def reference(preset, x, peak):
    if preset == "nvfp4":
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=peak / (6 * 448)).dequantize(torch.float32)
    return MXTensor.to_mx(x, MX_TYPES[preset], 32, ScaleCalculationMode.RCEIL).dequantize(torch.float32)


def layer(width=128):
    linear = nn.Linear(width, 32)
    linear.weight.data = spread(32, width, seed=1)
    return nn.Sequential(linear)


@pytest.mark.parametrize("preset", ["nvfp4", "mxfp4", "mxfp8"])
def test_values_equal_torchaos(preset):
    model, seen, x = layer(), spread(64, 128), spread(64, 128, seed=2)
    q = wrapq.quantize(model, wrapq.Recipe(preset, steps=[]), [seen])
    weight = model[0].weight.detach()
    rounded = reference(preset, weight, weight.abs().max())
    torch.testing.assert_close(
        wrapq.quantizers(q)["0.weight_quantizer"].dequantized(), rounded, rtol=1e-6, atol=0
    )
    expected = nn.functional.linear(reference(preset, x, seen.abs().max()), rounded, model[0].bias)
    torch.testing.assert_close(q(x), expected, rtol=1e-4, atol=1e-3)


def blocks_of(x, size):
    blocks = x.reshape(*x.shape[:-1], -1, size)
    return blocks, np.abs(blocks).max(-1, keepdims=True)


class TRT_FP4DynamicQuantize(OpRun):
    op_domain = "trt"

    def _run(self, x, whole, axis, block_size, scale_type):
        blocks, peaks = blocks_of(x, block_size)
        scales = (peaks / 6 / whole).clip(2**-6, 448).astype(ml_dtypes.float8_e4m3fn)
        codes = (blocks / (scales.astype(np.float32) * whole)).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
        return codes.reshape(x.shape), scales[..., 0]


class TRT_MXFP8DynamicQuantize(OpRun):
    op_domain = "trt"

    def _run(self, x, axis, block_size, output_dtype):
        blocks, peaks = blocks_of(x, block_size)
        exponents = np.ceil(np.log2(peaks / 448))
        return (blocks / 2**exponents).astype(ml_dtypes.float8_e4m3fn).reshape(x.shape), np.uint8(
            exponents[..., 0] + 127
        )


class TRT_MXFP8DequantizeLinear(OpRun):
    op_domain = "trt"

    def _run(self, codes, exponents, axis, block_size, output_dtype):
        return (codes.astype(np.float32) * (2 ** (exponents - np.float32(127))).repeat(block_size, axis),)


@pytest.mark.parametrize("preset", ["nvfp4", "mxfp8"])
def test_the_file_computes_what_was_simulated(preset, tmp_path):
    data = list(spread(8, 16, 128))
    q = wrapq.quantize(layer(), preset, data)
    wrapq.export_onnx(q, tmp_path / "model.onnx", data[0])
    onnx.checker.check_model(tmp_path / "model.onnx")
    ops = [TRT_FP4DynamicQuantize, TRT_MXFP8DynamicQuantize, TRT_MXFP8DequantizeLinear]
    file = ReferenceEvaluator(onnx.load(tmp_path / "model.onnx"), new_ops=ops)
    shipped = file.run(None, {file.input_names[0]: data[0].numpy()})[0]
    assert wrapq.compare(q(data[0]).detach(), torch.tensor(shipped)).sqnr_db > 50


@pytest.mark.parametrize("preset", ["nvfp4", "mxfp4", "mxfp8"])
def test_a_text_model_takes_the_steps_and_is_saved(preset, checkpoint, tmp_path):
    ids = torch.randint(3, 120, (8, 24), generator=torch.Generator().manual_seed(0))
    q = wrapq.quantize(checkpoint, preset, [ids])
    wrapq.save(q, tmp_path)
    assert wrapq.load(tmp_path, checkpoint)(ids).equal(q(ids))
    # Two bits of mantissa fewer cost 12 dB.
    fp8 = wrapq.verdict(wrapq.quantize(checkpoint, wrapq.Recipe("fp8", steps=[]), [ids]), [ids]).sqnr_db
    assert wrapq.verdict(q, [ids]).sqnr_db > fp8 - (2 if preset == "mxfp8" else 15)


def test_what_cannot_ship_is_refused_before_calibration(tmp_path):
    assert wrapq.Recipe("nvfp4").target == "tensorrt"
    with pytest.raises(wrapq.Error, match="onnxruntime cannot load"):
        wrapq.prepare(layer(), wrapq.Recipe("mxfp8", "onnxruntime"))
    with pytest.raises(wrapq.Error, match="Quantize the PyTorch module"):
        wrapq.prepare(saved(mlp(), tmp_path), "nvfp4")
    with pytest.raises(wrapq.Error, match="only be simulated and saved"):
        wrapq.check_exportable(wrapq.prepare(layer(), "mxfp4"))
    with pytest.raises(wrapq.Error, match="has 40 inputs, and TensorRT needs whole groups of 16"):
        wrapq.check_exportable(wrapq.prepare(layer(40), "nvfp4"))


FP8_SCALED = wrapq.Spec("int4", group_size=32, fp8_scale=True)


@pytest.mark.parametrize("steps", [[], ["gptq"]], ids=str)
@pytest.mark.parametrize("size", [1, 1e-4, 1e3])
@pytest.mark.parametrize("width", [128, 72])
def test_int4_with_fp8_scales_ships_as_simulated(steps, size, width, tmp_path):
    model, x = layer(width), spread(256, width)
    model[0].weight.data *= size
    model[0].weight.data[3] = 0
    model[0].weight.data[4] *= 1e-9
    q = wrapq.quantize(model, wrapq.Recipe("w4a16", weights=FP8_SCALED, steps=steps), [x])
    file = export(q, tmp_path, example=x, exporter="trace")
    (name,) = (value.name for value in file.model.graph.input)
    assert_same(q(x).detach(), *file(**{name: x}).values())
    assert file.kernels()["MatMulNBits"] == 1
    matrices = {tensor.data_type for tensor in file.initializers().values() if len(tensor.dims) == 2}
    assert matrices == {onnx.TensorProto.INT4, onnx.TensorProto.FLOAT8E4M3FN}


def test_fp8_scales_beat_float16_ones_of_the_same_size(sqnr):
    model, x = layer(), spread(2048, 128)
    halves, bytes_ = (
        wrapq.quantize(model, wrapq.Recipe("w4a16", weights=spec, steps=["gptq"]), [x])
        for spec in (wrapq.Spec("int4", group_size=64), FP8_SCALED)
    )
    assert sqnr(model(x), bytes_(x)) > sqnr(model(x), halves(x)) + 0.5


@pytest.mark.parametrize("float16", [False, True])
def test_fp8_scales_in_a_file_are_recovered(float16, tmp_path, sqnr):
    source, data = saved(mlp(), tmp_path), [{"x": spread(16, 64)}]
    q = wrapq.quantize(source, wrapq.Recipe("w4a16_thorough", float16=float16), data)
    file = export(q, tmp_path)
    assert sqnr(wrapq.OnnxModel(source)(**data[0])["y"], file(**data[0])["y"]) > 12
    del file.model.metadata_props[:]
    onnx.save(file.model, file.path)
    weights = wrapq.recover_recipe(file.path).recipe.weights
    assert (weights.format, weights.group_size, weights.fp8_scale) == ("int4", 32, True)


@pytest.mark.parametrize(
    "recipe", [wrapq.Recipe("nvfp4", steps=[]), wrapq.Recipe("w4a16_thorough", steps=[])]
)
def test_training_leaves_fp8_scales_on_their_grid(recipe):
    q = wrapq.quantize(layer(), recipe, [spread(16, 128)])
    assert not list(wrapq.begin_training(q))
