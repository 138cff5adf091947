"""Checkpoints, as transformers and the package compressed-tensors load them."""

import json
import shutil

import pytest
import torch
import transformers
from hard_models import harden, texts

import wrapq
from wrapq.cli import main

pytestmark = pytest.mark.usefixtures("no_gradients")
DATA, IDS = list(texts().split(1)), texts(2, 16, seed=1)


def recipe(preset="w8a8", **changes):
    return wrapq.Recipe(preset, target="compressed-tensors", **changes)


def served(folder, dtype=torch.float32):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    return model


def check_round_trip(model, chosen, folder, sqnr, margin=10):
    """The loaded model must be far closer to the simulation than that is to float."""
    q = wrapq.quantize(model, chosen, DATA)
    wrapq.export_checkpoint(q, folder)
    simulated = q(IDS).logits
    # The package unpacks FP4 only to bfloat16.
    loaded = served(folder, torch.bfloat16 if chosen.preset == "nvfp4" else torch.float32)
    assert sqnr(simulated, loaded(IDS).logits) > sqnr(model(IDS).logits, simulated) + margin
    return q, json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        ("w4a16", "pack-quantized"),
        ("w8a8", "int-quantized"),
        ("w4a8", "pack-quantized"),
        ("fp8", "float-quantized"),
    ],
)
def test_transformers_computes_what_was_simulated(llama, preset, format, both_ways, tmp_path, sqnr):
    q, config = check_round_trip(harden(llama), recipe(preset, **both_ways), tmp_path, sqnr)
    assert config["quantization_config"]["format"] == format
    assert config["quantization_config"]["ignore"] == ["lm_head"]
    is_rotated = any(note.step == "rotate" and note.applied for note in wrapq.step_notes(q))
    assert config["tie_word_embeddings"] is not is_rotated
    assert is_rotated or preset != "w8a8" or both_ways


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_each_family_with_its_biases_and_norms(tiny_model, tmp_path, sqnr):
    check_round_trip(harden(tiny_model), recipe("w4a16"), tmp_path, sqnr, margin=40)


def test_nvfp4_shares_one_scale_among_the_layers_that_a_server_merges(llama, tmp_path, sqnr):
    llama.model.layers[0].self_attn.v_proj.weight /= 8
    q, _ = check_round_trip(llama, recipe("nvfp4", inputs=None), tmp_path, sqnr, margin=15)
    tensors = wrapq.read_safetensors(tmp_path / "model.safetensors").tensors
    names = [f"model.layers.0.self_attn.{letter}_proj" for letter in "qkv"]
    assert len({float(tensors[f"{name}.weight_global_scale"]) for name in names}) == 1
    for name in names:
        stored = tensors[f"{name}.weight_scale"].float() / tensors[f"{name}.weight_global_scale"]
        assert stored.equal(wrapq.quantizers(q)[f"{name}.weight_quantizer"].scale)


def test_nvfp4_inputs(llama, tmp_path, sqnr):
    check_round_trip(llama, recipe("nvfp4"), tmp_path, sqnr, margin=1)


def test_layers_of_other_precisions_get_groups_of_their_own(llama, tmp_path, sqnr):
    overrides = {"*.up_proj.weight_quantizer": wrapq.Spec("int4", group_size=32)}
    chosen = recipe(
        skip=["*.0.mlp.down_proj.input_quantizer", "*.1.self_attn.k_proj.weight_quantizer"],
        overrides=overrides,
    )
    config = check_round_trip(harden(llama), chosen, tmp_path, sqnr)[1]["quantization_config"]
    assert (config["format"], len(config["config_groups"])) == ("mixed-precision", 3)
    assert config["ignore"] == [*(f"model.layers.1.self_attn.{letter}_proj" for letter in "qkv"), "lm_head"]
    (narrow,) = (group for group in config["config_groups"].values() if group["weights"]["num_bits"] == 4)
    assert {name.rpartition(".")[2] for name in narrow["targets"]} == {"gate_proj", "up_proj"}


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (recipe("npu"), "only the weights and inputs"),
        (recipe(kv_cache="int8"), "only the weights and inputs"),
        (recipe("w8a16"), "an input is NVFP4, or 8 bits"),
        (recipe(weights="uint4"), "a weight is symmetric"),
        (recipe(weights=wrapq.Spec("int4", group_size=64)), "whole groups must fill its 96 inputs"),
    ],
)
def test_what_the_format_lacks_is_refused_before_calibration(llama, chosen, message):
    with pytest.raises(wrapq.Error, match=message):
        wrapq.prepare(llama, chosen)


def test_other_models_and_targets_are_refused(llama, make_model, tmp_path):
    for model in (make_model("qwen3_vl"), llama.model, torch.nn.Linear(4, 4)):
        with pytest.raises(wrapq.Error, match="with their language model head"):
            wrapq.prepare(model, recipe())
    with pytest.raises(wrapq.Error, match="Quantize it for the target compressed-tensors"):
        wrapq.export_checkpoint(wrapq.quantize(llama, wrapq.Recipe("w4a16", steps=[])), tmp_path)
    with pytest.raises(wrapq.Error, match="Call export_checkpoint"):
        wrapq.export_onnx(wrapq.quantize(llama, recipe("w4a16", steps=[])), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_command_brings_the_tokenizer_and_replaces_only_its_own_output(checkpoint, tmp_path, capsys):
    source = shutil.copytree(checkpoint, tmp_path / "float")
    before = {file: file.read_bytes() for file in source.iterdir()}
    command = [
        "quantize",
        str(source),
        "--target",
        "compressed-tensors",
        "--steps",
        "none",
        "--no-verdict",
        "-o",
    ]
    for preset in ("fp8", "w4a16"):
        assert main([*command, str(tmp_path / "out"), "--recipe", preset]) == 0
    assert {file.name for file in (tmp_path / "out").iterdir()} == {file.name for file in before}
    assert served(tmp_path / "out").config.wrapq["recipe"]["preset"] == "w4a16"
    assert main([*command, str(source)]) == 2
    assert "holds a model that wrapq did not write" in capsys.readouterr().err
    assert before == {file: file.read_bytes() for file in source.iterdir()}


def test_tensors_without_a_config_are_replaced_only_if_they_are_wrapq_s(checkpoint, tmp_path):
    q = wrapq.quantize(checkpoint, recipe("w4a16", steps=[]))
    wrapq.export_checkpoint(q, tmp_path)
    (tmp_path / "config.json").unlink()
    assert tmp_path / "config.json" in wrapq.export_checkpoint(q, tmp_path)
    (tmp_path / "config.json").unlink()
    wrapq.write_safetensors(tmp_path / "model.safetensors", wrapq.Safetensors({"weight": torch.ones(1)}))
    with pytest.raises(wrapq.Error, match="did not write"):
        wrapq.export_checkpoint(q, tmp_path)


def test_no_file_of_an_earlier_model_stays_and_a_lost_source_loses_no_work(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint, tmp_path / "float")
    q = wrapq.quantize(source, recipe("w4a16", steps=[]))
    assert tmp_path / "out/tokenizer.json" in wrapq.export_checkpoint(q, tmp_path / "out")
    shutil.rmtree(source)
    with pytest.warns(UserWarning, match="no tokenizer was copied"):
        wrapq.export_checkpoint(q, tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"config.json", "model.safetensors"}
