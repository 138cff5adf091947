"""Misuse and bad input name their cause."""

import json
import shutil

import pytest
import torch
from torch import nn

import wrapq


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.mark.parametrize(
    "fields", [{"skip": ["*.down_prj"]}, {"overrides": {"*.down_prj": "int16"}}], ids=str
)
def test_misspelt_pattern(llama, fields):
    with pytest.raises(wrapq.Error, match=r"down_prj.*down_proj"):
        wrapq.prepare(llama, wrapq.Recipe(**fields))


def test_nan_in_the_data(llama, both_ways, make_ids):
    embeddings = llama.get_input_embeddings()(make_ids()).detach()
    broken = embeddings.clone()
    broken[1, 3, 5] = torch.nan
    q = wrapq.prepare(llama, wrapq.Recipe(**both_ways))
    with pytest.raises(ValueError, match=r"batch 1.*NaN") as error:
        wrapq.calibrate(q, [{"inputs_embeds": embeddings}, {"inputs_embeds": broken}])
    # Steps check the embeddings before any layer has run.
    place = "model.layers.0.self_attn.q_proj" if both_ways else "model"
    assert f"'{place}.input_quantizer'" in str(error.value)


def test_converting_without_data(llama, both_ways, make_ids):
    q = wrapq.prepare(llama, wrapq.Recipe(**both_ways))
    with pytest.raises(wrapq.Error, match="no calibration data"):
        wrapq.convert(q)
    with pytest.raises(wrapq.Error, match="no batch"):
        wrapq.calibrate(q, iter([]))
    wrapq.calibrate(q, make_ids())
    assert wrapq.convert(q) is q


def test_preparing_twice(llama):
    for model in (llama, llama.model.layers[0], nn.Linear(2, 2)):
        with pytest.raises(wrapq.Error, match="already prepared"):
            wrapq.prepare(wrapq.prepare(model))


def test_calibrating_the_original(llama, make_ids):
    wrapq.prepare(llama)
    with pytest.raises(wrapq.Error, match=r"wrapq\.prepare returns"):
        wrapq.calibrate(llama, make_ids())


def test_truncated_weights(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(wrapq.Error, match=r"model\.safetensors.*truncated"):
        wrapq.QuantTextModel.from_pretrained(folder)


def test_missing_weights(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(wrapq.Error, match=r"model\.safetensors"):
        wrapq.QuantTextModel.from_pretrained(folder)


def test_missing_shard(llama, tmp_path):
    llama.save_pretrained(tmp_path, max_shard_size="100KB")
    shard = sorted(tmp_path.glob("model-*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(wrapq.Error, match=f"{shard.name}.*missing"):
        wrapq.QuantTextModel.from_pretrained(tmp_path)


def test_unimplemented_option(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "dynamic", "factor": 2.0}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(wrapq.Error, match="dynamic"):
        wrapq.QuantTextModel.from_pretrained(folder)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare, self.extra = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.used(x)


def test_a_layer_that_no_batch_reached(both_ways):
    torch.manual_seed(0)
    model, x = Branches(), torch.randn(4, 8)
    with pytest.warns(UserWarning, match=r"spare.*extra") as caught:
        q = wrapq.quantize(model, wrapq.Recipe(**both_ways), x)
    assert len(caught) == 1
    found = wrapq.quantizers(q)
    assert not found["spare.input_quantizer"].enabled
    rounded = found["spare.weight_quantizer"].dequantized()
    assert not torch.equal(rounded, model.spare.weight)
    torch.testing.assert_close(rounded, model.spare.weight, rtol=0, atol=0.005)
    expected = nn.functional.linear(100 * x, rounded, model.spare.bias)
    torch.testing.assert_close(q.spare(100 * x), expected, rtol=0, atol=0.02 * expected.abs().max().item())


def test_an_adapter_is_not_dropped(llama):
    llama.model.layers[0].mlp.adapter = nn.Linear(64, 64)
    with pytest.raises(wrapq.Error, match=r"mlp\.adapter"):
        wrapq.prepare(llama)


def test_what_a_prepared_model_cannot_do(llama, make_ids):
    q = wrapq.prepare(llama)
    with pytest.raises(wrapq.Error, match=r"up_proj.*cannot be replaced"):
        q.model.layers[0].mlp.up_proj = nn.Linear(64, 96)
    with pytest.raises(wrapq.Error, match="output_attentions"):
        q(make_ids(), output_attentions=True)


def test_another_head_is_not_dropped_from_an_export(make_model, make_ids, tmp_path):
    q = wrapq.quantize(make_model("llama", "AutoModelForSequenceClassification"), "w8a8", make_ids())
    with pytest.raises(wrapq.Error, match="head of a LlamaForSequenceClassification"):
        wrapq.export_onnx(q, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: wrapq.Spec("int99"), "int99"),
        (lambda: wrapq.Spec(granularity="chanel"), "chanel"),
        (lambda: wrapq.Spec(observer="mes"), "mes.*mse"),
        (lambda: wrapq.Recipe("w8a9"), "w8a9.*w8a8"),
        (lambda: wrapq.Recipe(placement="all"), "all"),
        (lambda: wrapq.Recipe(weights=8), "Spec or a format"),
        (lambda: wrapq.prepare(nn.Linear(2, 2), "absent.json"), "absent.json.*missing"),
        (lambda: wrapq.prepare(nn.ReLU()), "nothing to quantize"),
        (lambda: wrapq.prepare([nn.Linear(2, 2)]), "not a list"),
        (lambda: wrapq.quantize(nn.Linear(2, 2)), "no data"),
        (lambda: wrapq.quantize(nn.Linear(2, 2), data="text"), "not a str"),
        (lambda: wrapq.quantize(nn.Linear(2, 2), data=["text"]), "not a str"),
        (lambda: wrapq.compare(nn.Linear(2, 2), nn.Linear(2, 2)), "batches"),
        (lambda: wrapq.QuantLinear(nn.ReLU()), "nn.Linear"),
        (lambda: wrapq.QuantTextModel(nn.Linear(2, 2)), "holds 0"),
    ],
)
def test_misuse(misuse, cause):
    with pytest.raises(wrapq.Error, match=cause):
        misuse()
