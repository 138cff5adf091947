"""What steps leave in a model is in its file, and costs it no fast kernel."""

import pytest
import torch
from hard_models import PRESETS, applied, batches, features, harden, mlp, notes, texts
from onnx_files import assert_same, export, positions

import wrapq

PROJECTIONS = 7
pytestmark = pytest.mark.usefixtures("no_gradients")


def assert_fast_kernels(file, preset, linears, heads):
    on_integers = linears if preset in ("w8a8", "npu") else 0
    weight_only = heads + (linears if preset == "w4a16" else 0)
    assert (file.integer_products(), file.kernels()["MatMulNBits"]) == (on_integers, weight_only)


def logits_in_two_calls(file, ids, mask):
    first = file.decode(ids[:, :4], mask[:, :4])
    return torch.cat([first["logits"], file.decode(ids[:, 4:], mask, first)["logits"]], 1)


def padded_texts():
    ids = texts(32, 6, seed=9)
    mask = torch.ones_like(ids)
    mask[0, :2] = mask[1, -2:] = 0
    return ids, mask


@pytest.mark.parametrize("cache_bits", [None, 8])
@pytest.mark.parametrize(
    ("preset", "target"),
    [(name, "onnxruntime") for name in PRESETS]
    + [(name, "tensorrt") for name in PRESETS if name not in ("w8a16", "npu")],
)
def test_presets(preset, target, cache_bits, llama, tmp_path):
    cache = cache_bits and wrapq.Recipe("npu", target=target).kv_cache
    recipe = wrapq.Recipe(preset, target=target, kv_cache=cache)
    q = wrapq.quantize(wrapq.QuantTextModel(harden(llama)), recipe, texts())
    assert "gptq" in applied(q)
    # With groups of 32 and an 8-bit cache, this small model declines rotation.
    declines_rotation = (preset, target, cache_bits) == ("w4a16", "onnxruntime", 8)
    assert preset == "fp8" or applied(q) >= ({"smooth"} if declines_rotation else {"rotate", "smooth"})
    ids, mask = padded_texts()
    real, is_for_runtime = mask == 1, target == "onnxruntime"

    dynamic = export(q, tmp_path / "dynamic", optimize=is_for_runtime)
    assert_same(q(ids, mask, positions(mask))[real], logits_in_two_calls(dynamic, ids, mask)[real])
    fixed = export(q, tmp_path / "fixed", optimize=is_for_runtime, length=6)
    rows = [fixed(input_ids=ids[row, None], attention_mask=mask[row, None])["logits"] for row in range(32)]
    assert_same(q(ids, mask)[real], torch.cat(rows)[real])
    for file in (dynamic, fixed) if is_for_runtime else ():
        assert_fast_kernels(file, preset, 2 * PROJECTIONS, heads=1)


@pytest.mark.parametrize("preset", ["w8a8", "w4a16", "npu"])
def test_families(tiny_model, preset, tmp_path):
    q = wrapq.quantize(wrapq.QuantTextModel(harden(tiny_model)), preset, texts())
    ids, mask = padded_texts()
    actual = logits_in_two_calls(export(q, tmp_path), ids, mask)
    assert_same(q(ids, mask, positions(mask))[mask == 1], actual[mask == 1])


@pytest.mark.parametrize("preset", ["w8a8", "npu"])
def test_a_rotation_in_two_mixes(preset, make_model, tmp_path):
    model = harden(make_model(hidden_size=96, head_dim=24, attention_bias=True, mlp_bias=True))
    q = wrapq.quantize(wrapq.QuantTextModel(model), preset, texts())
    assert "rotate" in applied(q)
    file, ids = export(q, tmp_path), texts(32, 6, seed=9)
    assert_same(q(ids), file.decode(ids)["logits"])
    assert_fast_kernels(file, preset, 2 * PROJECTIONS, heads=1)


@pytest.mark.parametrize("preset", ["w8a8", "w4a8", "npu"])
def test_a_promoted_input(preset, make_model, tmp_path):
    model = harden(make_model(num_hidden_layers=5))
    recipe = wrapq.Recipe(preset, steps=["promote"])
    q = wrapq.quantize(wrapq.QuantTextModel(model), recipe, texts())
    assert applied(q) == {"promote"}
    file, ids = export(q, tmp_path), texts(32, 4, seed=9)
    assert_same(q(ids), file.decode(ids)["logits"])
    if preset != "w4a8":
        (promoted,) = (note.place for note in wrapq.step_notes(q) if note.applied)
        readers = {"q_proj": 3, "gate_proj": 2}.get(promoted.rpartition(".")[2], 1)
        assert file.integer_products() == 5 * PROJECTIONS - readers


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("shape", [(-1, 128), (-1, 4, 128)], ids=["rows", "tokens"])
def test_a_centred_and_mixed_mlp(shape, preset, tmp_path):
    x, *data = (features(width=128, seed=seed).view(shape) for seed in (99, *range(8)))
    q = wrapq.quantize(mlp(128, bias=False), preset, data)
    if preset == "w8a8":
        assert "centred" in notes(q, "smooth")["0"].detail
        assert "hadamard" in applied(q)
    file = export(q, tmp_path, example=x[:3])
    assert_same(q(x), file(input=x)["output"])
    assert_fast_kernels(file, preset, 2, heads=0)


@pytest.mark.parametrize("preset", ["w8a8", "w4a16"])
def test_a_correction_adds_a_bias(preset, tmp_path):
    q = wrapq.quantize(mlp(bias=False), wrapq.Recipe(preset, steps=["correct_bias"]), batches(features))
    assert applied(q) == {"correct_bias"}
    x = features(seed=99)
    file = export(q, tmp_path, example=x[:3])
    assert_same(q(x), file(input=x)["output"])
    assert_fast_kernels(file, preset, 2, heads=0)
