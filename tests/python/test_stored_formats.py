"""What each version of a format stored must open, whole, in every later release. Never write tests/stored anew."""

import json
from pathlib import Path

import pytest
import torch

import wrapq
from wrapq.recipes import as_recipe

STORED = Path(__file__).parents[1] / "stored"


def test_every_version_that_is_written_has_a_fixture(tmp_path):
    q = wrapq.quantize(STORED / "float", wrapq.Recipe("w4a16", steps=[]))
    wrapq.save(q, tmp_path)
    wrapq.export_onnx(q, tmp_path / "model.onnx")
    recipe, checkpoint = (
        json.loads(text) for text in (wrapq.Recipe().to_json(), (tmp_path / "wrapq.json").read_text())
    )
    export = wrapq.inspect(tmp_path / "model.onnx").metadata["wrapq.format_version"]
    names = {
        f"recipe-{recipe['version']}.json",
        f"checkpoint-{checkpoint['version']}",
        f"export-{export}.onnx",
    }
    assert names <= {file.name for file in STORED.iterdir()}


def test_a_recipe_of_version_1_keeps_every_key():
    stored = json.loads((STORED / "recipe-1.json").read_text())
    assert json.loads(as_recipe(STORED / "recipe-1.json").to_json()).items() >= stored.items()


@pytest.mark.usefixtures("no_gradients")
def test_a_checkpoint_of_version_1_gives_its_logits(sqnr):
    q = wrapq.load(STORED / "checkpoint-1", STORED / "float")
    stored = wrapq.read_safetensors(STORED / "logits.safetensors").tensors
    # Another CPU may round a few values the other way.
    assert sqnr(stored["logits"], q(stored["ids"])) > 50
    with wrapq.DisabledScope(wrapq.quantizers(q)):
        assert sqnr(stored["logits"], q(stored["ids"])) < 45
    assert wrapq.as_model(q).recipe == as_recipe(STORED / "recipe-1.json")
    assert torch.is_tensor(wrapq.quantizers(q)["model.layers.0.self_attn.key_quantizer"].scale)
    assert len(wrapq.step_notes(q)) == len(
        json.loads((STORED / "checkpoint-1/wrapq.json").read_text())["notes"]
    )


def test_an_export_of_version_1_tells_its_recipe():
    metadata = wrapq.inspect(STORED / "export-1.onnx").metadata
    assert wrapq.Recipe.from_json(metadata["wrapq.recipe"]) == as_recipe(STORED / "recipe-1.json")
