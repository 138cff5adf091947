"""The presets that Transformers.js loads: their forms, their numbers and their float16."""

import numpy as np
import onnx
import pytest
import torch
from graphs import all_nodes, batches, build, mlp, normal, quantized, saved, session, sqnr, weight
from networks import IMAGES, TOKENS, branching, encoder_layer, residual_network
from onnx.numpy_helper import to_array
from onnx_files import export

import wrapq

FLOORS = {"fp16": 55, "q8": 30, "int8": 30, "uint8": 30, "q4": 16, "q4f16": 16, "bnb4": 16}
ROWS = batches(32, 64)[0]
LOWEST = np.finfo(np.float32).min


def product(width=64, opset=17):
    return build(
        f"(float[N, {width}] x) => (float[N, 24] y) {{ y = MatMul(x, w) }}", opset, w=weight(width, 24)
    )


def half_values(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    return {
        value.name
        for value in graph.value_info
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    }


@pytest.mark.parametrize("mode", FLOORS)
@pytest.mark.parametrize(("network", "feeds"), [(encoder_layer, TOKENS[0]), (residual_network, IMAGES[0])])
def test_each_mode_needs_no_data_and_keeps_the_interface(mode, network, feeds, tmp_path):
    model = network()
    result = quantized(model, tmp_path, None, mode)
    assert result.sqnr(feeds) > FLOORS[mode]
    assert (result.model.graph.input, result.model.graph.output) == (model.graph.input, model.graph.output)
    assert not {"QuantizeLinear", "DequantizeLinear", "ConvInteger"} & result.ops().keys()


@pytest.mark.parametrize(
    ("mode", "kernels"),
    [
        ("int8", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"]),
        ("uint8", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"]),
        ("q4", ["MatMulNBits"]),
        ("q4f16", ["MatMulNBits"]),
        ("bnb4", ["MatMulBnb4"]),
    ],
)
def test_every_linear_runs_on_its_modes_kernel(mode, kernels, tmp_path):
    result = quantized(encoder_layer(), tmp_path, None, mode)
    assert sum(result.kernels()[name] for name in kernels) == 6
    found = wrapq.inspect(result.path)
    assert (found.groups["weights"], found.float_layers) == (6, [])


@pytest.mark.parametrize("mode", ["int8", "uint8"])
def test_convolutions_are_small_in_the_file_and_float_in_the_runtime(mode, tmp_path):
    result = quantized(residual_network(), tmp_path, None, mode)
    assert set(result.large_tensors()) == {mode.upper()}
    assert not {"Sub", "QLinearConv"} & result.kernels().keys()
    assert wrapq.inspect(result.path).groups["weights"] == 8


@pytest.mark.parametrize("mode", FLOORS)
def test_branches_share_one_copy_of_a_weight(mode, tmp_path):
    result = quantized(branching(), tmp_path, None, mode)
    assert len(result.large_tensors()) == 3
    assert "FLOAT" not in result.large_tensors()
    assert min(result.sqnr(ROWS | {"flag": np.array(flag)}) for flag in (True, False)) > FLOORS[mode] - 2


@pytest.mark.parametrize("width", [64, 200])
@pytest.mark.parametrize(
    ("mode", "changes"),
    [
        ("q4", {}),
        ("q4", {"symmetric": False}),
        ("q4", {"block_size": 128}),
        ("bnb4", {}),
        ("bnb4", {"quant_type": 0}),
    ],
    ids=str,
)
def test_the_runtime_unpacks_the_values_that_were_rounded(mode, changes, width, tmp_path):
    recipe = wrapq.variant_recipe(mode, wrapq.VariantOptions(**changes))
    result = quantized(product(width), tmp_path, None, recipe)
    unpacked = session(result.path).run(None, {"x": np.eye(width, dtype=np.float32)})[0]
    np.testing.assert_allclose(
        unpacked.T, wrapq.quantizers(result.q)["y.weight_quantizer"].dequantized(), atol=1e-6
    )
    assert sqnr(weight(width, 24), unpacked) > 18


@pytest.mark.parametrize("format", ["int4", "nf4"])
@pytest.mark.parametrize("target", ["transformers.js", "tensorrt"])
def test_searched_scales_come_near_the_best_of_a_thousand(format, target, tmp_path):
    recipe = wrapq.Recipe("q4", target, weights=wrapq.Spec(format, group_size=32, searched=True))
    quantizer = wrapq.quantizers(wrapq.quantize(saved(product(), tmp_path), recipe))["y.weight_quantizer"]
    groups = torch.tensor(weight(64, 24)).T.reshape(-1, 32)
    covering = groups.abs().amax(1, keepdim=True) / wrapq.Format(format).highest
    factors = torch.linspace(0.5, 1.3, 500)
    tried = torch.cat([factors, -factors]) if target != "tensorrt" else factors
    errors = torch.stack(
        [(wrapq.fake_quantize(groups, format, covering * f) - groups).square().sum(1) for f in tried]
    )
    found = (quantizer.dequantized().reshape(-1, 32) - groups).square().sum()
    assert found < 1.04 * errors.amin(0).sum()
    assert found < 0.95 * (wrapq.fake_quantize(groups, format, covering) - groups).square().sum()
    assert target != "tensorrt" or (quantizer.scale > 0).all()


def test_data_lets_the_steps_run(tmp_path):
    mixing = normal(8, 64)
    data = [
        {"x": batch["x"] @ mixing + normal(64, 64, seed=index) / 20}
        for index, batch in enumerate(batches(64, 8, count=9))
    ]
    without, steps = (quantized(mlp(), tmp_path, given, "q4").sqnr(data[0]) for given in (None, data[1:]))
    assert steps > without + 3


def test_dynamic_int8_leaves_room_for_cpus_without_vnni(tmp_path):
    model = build(
        "(float[N, 64] x) => (float[N, 24] y) { y = MatMul(x, w) }", w=np.ones((64, 24), np.float32)
    )
    assert (
        wrapq.quantizers(quantized(model, tmp_path, None, "int8").q)["y.weight_quantizer"].codes().max() == 64
    )


def test_a_newer_opset_is_lowered_for_the_older_runtime(tmp_path):
    model = product(opset=24)
    model.ir_version = 12
    written = quantized(model, tmp_path, None, "q4").model
    assert (written.ir_version, written.opset_import[0].version) == (10, 22)


def test_the_onnx_packages_own_default_opset_is_taken(tmp_path):
    model = product(opset=onnx.defs.onnx_opset_version())
    model.ir_version = onnx.IR_VERSION
    q = wrapq.quantize(saved(model, tmp_path), "w8a8", [ROWS])
    assert sqnr(ROWS["x"] @ weight(64, 24), q(**ROWS)["y"].numpy()) > 30


@pytest.mark.parametrize("mask", ["Mul(drop, lowest)", "Where(dropped, filled, drop)"])
def test_a_mask_stays_a_mask_in_float16(mask, tmp_path):
    text = f"""(float[N, 64] x, int64[N, 24] keep) => (float[N, 24] y) {{
        kept = Cast<to = 1>(keep)  drop = Sub(one, kept)  dropped = Cast<to = 9>(drop)  size = Shape(keep)
        filled = ConstantOfShape<value = float[1] {{-3.4e38}}>(size)  bias = {mask}
        scores = MatMul(x, w)  once = Add(scores, bias)  twice = Add(once, bias)  y = Softmax(twice) }}"""
    result = quantized(
        build(text, w=weight(64, 24), one=np.float32(1), lowest=LOWEST), tmp_path, None, "fp16"
    )
    keep = np.tri(32, 24, dtype=np.int64)
    assert result.sqnr(ROWS | {"keep": keep}) > 55
    assert np.isfinite(session(result.path).run(None, ROWS | {"keep": 0 * keep})[0]).all()
    assert wrapq.export_onnx(result.q, result.path).clamped == 1


@pytest.mark.parametrize("square", ["Pow(d, two)", "Mul(d, d)"])
def test_a_spelled_out_norm_stays_float32(square, tmp_path):
    text = f"""(float[N, 64] x) => (float[N, 64] y) {{
        h = MatMul(x, w)  mean = ReduceMean<axes = [-1]>(h)  d = Sub(h, mean)  square = {square}
        variance = ReduceMean<axes = [-1]>(square)  padded = Add(variance, epsilon)  root = Sqrt(padded)
        unit = Div(d, root)  scaled = Mul(unit, gain)  normed = Add(scaled, gain)  y = MatMul(normed, w) }}"""
    model = build(text, w=weight(64, 64), two=np.float32(2), epsilon=np.float32(1e-12), gain=normal(64))
    result = quantized(model, tmp_path, None, "fp16")
    halves = half_values(result.model)
    assert "h" in halves
    assert not halves & {"mean", "d", "square", "variance", "padded", "root", "unit"}
    assert result.sqnr({"x": 800 * ROWS["x"]}) > 55


def test_positions_and_large_numbers_stay_float32(tmp_path):
    text = """(float[N, 64] x, int64[N, 1] position) => (float[N, 64] y, float[N, 64] huge) {
        place = Cast<to = 1>(position)  angle = Mul(place, rates)  wave = Sin(angle)
        h = MatMul(x, w)  y = Add(h, wave)  huge = Mul(h, million) }"""
    model = build(
        text, w=weight(64, 64), rates=np.geomspace(1, 1e-4, 64, dtype=np.float32), million=np.float32(1e6)
    )
    assert (
        quantized(model, tmp_path, None, "fp16").sqnr(ROWS | {"position": np.arange(30_001, 30_033)[:, None]})
        > 55
    )


def test_an_input_that_must_be_float32_stays_so(tmp_path):
    text = """(float[N, 3, 24, 24] x) => (float[N, 32, 44, 44] y) {
        h = Conv(x, w)  wide = Cast<to = 1>(h)  large = Resize<mode = "linear">(wide, , scales)  y = Tanh(large) }"""
    model = build(text, w=weight(32, 3, 3, 3), scales=np.float32([1, 1, 2, 2]))
    assert quantized(model, tmp_path, None, "fp16").sqnr(IMAGES[0]) > 55


def test_the_verdict_sees_float16(tmp_path):
    assert 55 < wrapq.verdict(quantized(mlp(), tmp_path, None, "fp16").q, [ROWS]).sqnr_db < 90


def test_variants_equal_their_presets(tmp_path):
    source = saved(encoder_layer(), tmp_path)
    variants = wrapq.Variants(wrapq.OnnxModel(source))
    for mode in wrapq.VARIANT_SUFFIXES:
        variants.write(mode, tmp_path / "variant.onnx")
        assert (tmp_path / "variant.onnx").read_bytes() == quantized(
            source, tmp_path, None, mode
        ).path.read_bytes()


def test_the_options_reach_the_file(tmp_path):
    options = wrapq.VariantOptions(
        per_channel=False, reduce_range=True, accuracy_level=4, op_block_list=["Conv", "Softmax"]
    )

    def written(model, mode):
        wrapq.Variants(wrapq.OnnxModel(saved(model, tmp_path)), options).write(
            mode, tmp_path / "variant.onnx"
        )
        return onnx.load(tmp_path / "variant.onnx")

    stored = {
        tensor.name: to_array(tensor) for tensor in written(residual_network(), "uint8").graph.initializer
    }
    assert [name for name in stored if name.endswith(".codes")] == ["y.weight_quantizer.codes"]
    assert (stored["y.weight_quantizer.codes"].max(), stored["y.weight_quantizer.scale"].size) == (127, 1)
    products = [
        node for node in all_nodes(written(encoder_layer(), "q4").graph) if node.op_type == "MatMulNBits"
    ]
    assert {onnx.helper.get_node_attr_value(node, "accuracy_level") for node in products} == {4}
    assert {"scores", "p"} & half_values(written(encoder_layer(), "fp16")) == {"scores"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_size": 48}, "power of two"),
        ({"quant_type": 2}, "quant_type"),
        ({"accuracy_level": 5}, "from 0 to 4"),
    ],
)
def test_bad_options_are_refused_before_any_work(changes, message, tmp_path):
    with pytest.raises(wrapq.Error, match=message):
        wrapq.Variants(wrapq.OnnxModel(saved(mlp(), tmp_path)), wrapq.VariantOptions(**changes))


@pytest.mark.parametrize("mode", FLOORS)
def test_a_decoder_takes_each_mode(mode, checkpoint, tmp_path):
    ids = torch.arange(3, 19).view(1, 16)
    q = wrapq.quantize(checkpoint, mode)
    shipped = export(q, tmp_path).decode(ids)["logits"]
    assert wrapq.compare(q(ids), shipped).sqnr_db > (45 if mode in ("fp16", "q4", "q4f16", "bnb4") else 25)
