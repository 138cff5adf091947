"""Exported text models in ONNX Runtime, against transformers and the simulation."""

import math

import onnx
import pytest
import torch
from onnx_files import assert_same, export, positions

import wrapq

PROJECTIONS = 7
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def quantize(make_ids):
    def run(model, recipe="w8a8"):
        return wrapq.quantize(wrapq.QuantTextModel(model), recipe, [make_ids(8, 24, seed=9)])

    return run


def padding_mask(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :3] = 0
    mask[1, -2:] = 0
    return mask


def test_float_file_matches_transformers(tiny_model, make_ids, sqnr, tmp_path):
    file = export(wrapq.QuantTextModel(tiny_model), tmp_path)
    assert "QuantizeLinear" not in file.ops()
    # Longer than the model's max_position_embeddings, and than Mistral's window.
    ids, mask = make_ids(3, 150), padding_mask(3, 150)
    expected = tiny_model(input_ids=ids, attention_mask=mask, position_ids=positions(mask)).logits
    assert sqnr(expected[mask == 1], file.decode(ids, mask)["logits"][mask == 1]) > 80


def test_steps_on_a_past_match_one_pass(tiny_model, make_ids, sqnr, tmp_path):
    file = export(wrapq.QuantTextModel(tiny_model), tmp_path)
    ids, mask = make_ids(2, 16), torch.ones(2, 16, dtype=torch.long)
    mask[0, :3] = 0
    expected = tiny_model(input_ids=ids, attention_mask=mask, position_ids=positions(mask)).logits
    step = file.decode(ids[:, :9], mask[:, :9])
    for start, end in ((9, 10), (10, 15), (15, 16)):
        step = file.decode(ids[:, start:end], mask[:, :end], step)
        assert sqnr(expected[:, start:end], step["logits"]) > 80
        assert step["present.0.key"].shape[2] == end


@pytest.mark.parametrize("placement", ["matmuls", "attention", "everything"])
@pytest.mark.parametrize("preset", ["w8a8", "w8a16", "w4a16"])
def test_file_matches_simulation(tiny_model, preset, placement, quantize, make_ids, tmp_path):
    quantized = quantize(tiny_model, wrapq.Recipe(preset, placement=placement, steps=[]))
    file = export(quantized, tmp_path)
    ids, mask = make_ids(24, 8), padding_mask(24, 8)
    expected = quantized(ids, mask, positions(mask))
    first = file.decode(ids[:, :5], mask[:, :5])
    logits = torch.cat([first["logits"], file.decode(ids[:, 5:], mask, first)["logits"]], 1)
    assert_same(expected[mask == 1], logits[mask == 1])


@pytest.mark.parametrize("placement", ["matmuls", "everything"])
def test_quantized_file_is_right_beyond_any_length_seen(llama, placement, quantize, make_ids, sqnr, tmp_path):
    quantized = quantize(llama, wrapq.Recipe("w8a16", placement=placement))
    ids = make_ids(1, 200)
    assert sqnr(quantized(ids)[:, 150:], export(quantized, tmp_path).decode(ids)["logits"][:, 150:]) > 45


def test_inputs_and_outputs_have_optimums_names(llama, quantize, tmp_path):
    total = "past_sequence_length + sequence_length"
    caches = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    assert list(export(quantize(llama), tmp_path).shapes().items()) == [
        ("input_ids", ["batch_size", "sequence_length"]),
        ("attention_mask", ["batch_size", total]),
        ("position_ids", ["batch_size", "sequence_length"]),
        *((f"past_key_values.{name}", ["batch_size", 2, "past_sequence_length", 16]) for name in caches),
        ("logits", ["batch_size", "sequence_length", 128]),
        *((f"present.{name}", ["batch_size", 2, total, 16]) for name in caches),
    ]


@pytest.mark.parametrize("length", [None, 8])
@pytest.mark.parametrize("placement", ["matmuls", "attention", "everything"])
def test_every_8_bit_layer_runs_on_integers(make_model, placement, length, both_ways, quantize, tmp_path):
    model = make_model("llama", attention_bias=True, mlp_bias=True)
    file = export(
        quantize(model, wrapq.Recipe("w8a8", placement=placement, **both_ways)), tmp_path, length=length
    )
    attention_products = 2
    on_integers = PROJECTIONS + (0 if placement == "matmuls" else attention_products)
    assert file.integer_products() == 2 * on_integers
    assert file.kernels()["MatMulNBits"] == 1


def test_4_bit_layers_are_packed_and_run_as_matmul_n_bits(llama, quantize, tmp_path):
    file = export(quantize(llama, "w4a16"), tmp_path)
    codes = file.initializers()["model.layers.0.mlp.up_proj.weight_quantizer.codes"]
    assert (codes.data_type, len(codes.raw_data)) == (onnx.TensorProto.INT4, 64 * 96 // 2)
    assert file.kernels()["MatMulNBits"] == 2 * PROJECTIONS + 1


@pytest.mark.parametrize(
    "table",
    [
        wrapq.Spec("int8"),
        wrapq.Spec("uint8"),
        wrapq.Spec("int8", granularity="tensor"),
        wrapq.Spec("int4", group_size=32),
        wrapq.Spec("uint4", group_size=16),
        wrapq.Spec("int12"),
        wrapq.Spec("fp8_e4m3"),
    ],
    ids=lambda spec: spec.describe(),
)
def test_tied_table_is_stored_once(llama, table, quantize, make_ids, tmp_path):
    quantized = quantize(llama, wrapq.Recipe("w8a8", tables=table))
    file = export(quantized, tmp_path)
    assert sum(math.prod(tensor.dims) == 128 * 64 for tensor in file.initializers().values()) == 1
    ids = make_ids(16, 6)
    assert_same(quantized(ids), file.decode(ids)["logits"])


def test_skipped_layers_stay_float(llama, quantize, make_ids, tmp_path):
    quantized = quantize(llama, wrapq.Recipe("w8a8", skip=["*.k_proj", "*.embed_tokens", "lm_head"]))
    file = export(quantized, tmp_path)
    types = [tensor.data_type for name, tensor in file.initializers().items() if "k_proj.weight" in name]
    assert types == 2 * [onnx.TensorProto.FLOAT]
    assert sum(math.prod(tensor.dims) == 128 * 64 for tensor in file.initializers().values()) == 1
    assert file.integer_products() == 2 * (PROJECTIONS - 1)
    ids = make_ids(16, 6)
    assert_same(quantized(ids), file.decode(ids)["logits"])


@pytest.mark.parametrize("placement", ["matmuls", "everything"])
def test_fixed_length_has_only_static_shapes(tiny_model, placement, quantize, make_ids, tmp_path):
    quantized = quantize(tiny_model, wrapq.Recipe("w8a8", placement=placement))
    file = export(quantized, tmp_path, length=9)
    assert [value.name for value in file.model.graph.input] == ["input_ids", "attention_mask"]
    assert not file.ops().keys() & {"Shape", "Range", "Cos", "Sin", "Expand", "ConstantOfShape"}
    inferred = onnx.shape_inference.infer_shapes(file.model, strict_mode=True).graph
    values = {value.name: value for value in (*inferred.value_info, *inferred.output)}
    for name in (name for node in inferred.node for name in node.output):
        assert all(dim.dim_value > 0 for dim in values[name].type.tensor_type.shape.dim), name

    ids, mask = make_ids(12, 9), padding_mask(12, 9)
    rows = [file(input_ids=ids[row, None], attention_mask=mask[row, None])["logits"] for row in range(12)]
    assert_same(quantized(ids, mask)[mask == 1], torch.cat(rows)[mask == 1])


@pytest.mark.parametrize("length", [0, -1, 10**9])
def test_impossible_length_is_refused(llama, length, tmp_path):
    with pytest.raises(wrapq.Error, match=f"fixed length.*not {length}"):
        wrapq.export_onnx(wrapq.QuantTextModel(llama), tmp_path / "model.onnx", length=length)


def test_model_without_a_head_gives_hidden_states(make_model, make_ids, sqnr, tmp_path):
    model = make_model("qwen3", auto_class="AutoModel")
    ids = make_ids()
    hidden = export(wrapq.QuantTextModel(model), tmp_path).decode(ids)["last_hidden_state"]
    assert sqnr(model(ids).last_hidden_state, hidden) > 80


def test_prepared_transformers_model_exports(tiny_model, make_ids, tmp_path):
    quantized = wrapq.quantize(tiny_model, "w8a8", [{"input_ids": make_ids(8, 24, seed=9)}])
    ids = make_ids(16, 6)
    assert_same(quantized(input_ids=ids).logits, export(quantized, tmp_path).decode(ids)["logits"])


def test_bfloat16_model_exports_in_float32(llama, make_ids, sqnr, tmp_path):
    file = export(wrapq.QuantTextModel(llama.bfloat16()), tmp_path)
    ids = make_ids()
    assert sqnr(llama.float()(ids).logits, file.decode(ids)["logits"]) > 45


@pytest.mark.parametrize("preset", ["w8a8", "w4a16"])
def test_tensorrt_file_is_symmetric_and_plain(llama, preset, both_ways, quantize, make_ids, tmp_path):
    quantized = quantize(llama, wrapq.Recipe(preset, target="tensorrt", **both_ways))
    file = export(quantized, tmp_path, optimize=False)
    assert "Sum" not in file.ops()
    for name, tensor in file.initializers().items():
        if name.endswith(".zero_point"):
            assert tensor.data_type == onnx.TensorProto.INT8 and not any(tensor.raw_data)
        if name.endswith(".scale"):
            assert (onnx.numpy_helper.to_array(tensor) > 0).all()
    readers = {n.op_type for n in file.model.graph.node if any(name.endswith(".codes") for name in n.input)}
    assert readers == {"DequantizeLinear"}
    ids = make_ids(16, 6)
    assert_same(quantized(ids), file.decode(ids)["logits"])
