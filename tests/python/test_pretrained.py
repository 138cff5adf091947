"""Hugging Face models as float ONNX files."""

import json
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub.errors import OfflineModeIsEnabled
from small_models import (
    LAYERS,
    folder_contents,
    write_bert,
    write_image_processor,
    write_json,
    write_mlp,
    write_pretrained,
)

import wrapq
from wrapq import hub
from wrapq.pretrained import export_pretrained

RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_export(model, inputs, shapes, outputs, **options):
    export_pretrained("model", "out/float.onnx", **options)
    session = onnxruntime.InferenceSession("out/float.onnx")
    assert {given.name: given.shape for given in session.get_inputs()} == shapes
    assert [given.name for given in session.get_outputs()] == outputs
    with torch.no_grad():
        expected = model(**inputs)
    for name, found in zip(
        outputs, session.run(None, {k: v.numpy() for k, v in inputs.items()}), strict=True
    ):
        torch.testing.assert_close(torch.from_numpy(found), expected[name], atol=1e-4, rtol=1e-4)
    assert list(Path("out").iterdir()) == [Path("out/float.onnx")]


def tokens(batch, length):
    ids = torch.arange(batch * length).view(batch, length) + 4
    return {"input_ids": ids, "attention_mask": (ids < ids.max() - 1).long()}


def test_an_encoder_keeps_its_head_and_takes_any_text(capfd):
    model = write_bert("model")
    capfd.readouterr()
    inputs = tokens(1, 24) | {"token_type_ids": torch.ones(1, 24).long()}
    check_export(model, inputs, {name: ["batch", "sequence"] for name in inputs}, ["logits"])
    assert capfd.readouterr() == ("", "")
    names = [node.name for node in onnx.load("out/float.onnx").graph.node]
    assert "/bert/encoder/layer/0/attention/self/query/MatMul" in names
    assert len(set(names)) == len(names)
    assert torch.__path__[0].encode() not in Path("out/float.onnx").read_bytes()


def test_a_length_fixes_the_shapes_of_a_language_model():
    model = write_pretrained("model", "GPT2LMHeadModel", vocab_size=40, n_embd=16, n_layer=1, n_head=2)
    inputs = tokens(1, 6)
    check_export(model, inputs, {name: [1, 6] for name in inputs}, ["logits"], length=6)


def test_the_processor_fixes_the_size_of_images():
    model = write_pretrained("model", "ViTModel", **LAYERS, image_size=16, patch_size=8)
    write_image_processor("model")
    shapes = {"pixel_values": ["batch", 3, 16, 16]}
    check_export(
        model, {"pixel_values": torch.rand(1, 3, 16, 16)}, shapes, ["last_hidden_state", "pooler_output"]
    )


def test_a_convolutional_model_without_a_processor_takes_any_size():
    model = write_pretrained("model", "ResNetForImageClassification", **RESNET)
    shapes = {"pixel_values": ["batch", 3, "height", "width"]}
    check_export(model, {"pixel_values": torch.rand(1, 3, 33, 50)}, shapes, ["logits"])


def test_of_a_speech_model_the_encoder_is_exported():
    sizes = {
        "d_model": 12,
        "encoder_ffn_dim": 16,
        "decoder_ffn_dim": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    model = write_pretrained("model", "WhisperForConditionalGeneration", **sizes, max_source_positions=100)
    write_json(
        "model/preprocessor_config.json", feature_extractor_type="WhisperFeatureExtractor", chunk_length=2
    )
    inputs, shapes = {"input_features": torch.rand(1, 80, 200)}, {"input_features": ["batch", 80, 200]}
    with pytest.warns(UserWarning, match="only its encoder"):
        check_export(model.get_encoder(), inputs, shapes, ["last_hidden_state"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "needs code of its own"),
        ({"model_type": "unheard-of", "architectures": ["Unheard"]}, "cannot load.*unheard-of"),
        ({"architectures": ["BertForSequenceClassification"]}, "lacks.*'classifier.weight'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
    ],
)
def test_a_model_that_cannot_be_exported_is_refused(changes, cause):
    write_bert("model", "BertModel")
    write_json("model/config.json", **json.loads(Path("model/config.json").read_text()) | changes)
    Path("model/own.py").write_text("open('ran', 'w').close()")
    before = folder_contents()
    with pytest.raises(wrapq.Error, match=cause):
        export_pretrained("model", "out/float.onnx")
    assert folder_contents() == before


def test_a_model_of_two_kinds_of_input_is_refused():
    vision = LAYERS | {"image_size": 16, "patch_size": 8}
    write_pretrained("model", "CLIPModel", text_config=LAYERS, vision_config=vision)
    with pytest.raises(wrapq.Error, match="image and text together"):
        export_pretrained("model", "float.onnx")


def test_an_export_that_differs_from_the_model_is_refused(monkeypatch):
    model = write_pretrained("model", "ResNetModel", **RESNET)
    pooler = type(model.pooler)
    pool = pooler.forward
    monkeypatch.setattr(pooler, "forward", lambda self, x: pool(self, x) + torch.compiler.is_exporting())
    with pytest.raises(wrapq.Error, match="differs from the model: 'pooler_output'"):
        export_pretrained("model", "float.onnx")
    assert list(Path().iterdir()) == [Path("model")]


@pytest.fixture
def downloaded(monkeypatch):
    """Stands in for the Hub, whose one repository has the files of the folder `hub`."""
    names = []

    def download(_name, file):
        names.append(file)
        return f"hub/{file}"

    def list_files(_name):
        return [file.relative_to("hub").as_posix() for file in Path("hub").rglob("*.*")]

    Path("hub/onnx").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", list_files)
    return names


@pytest.mark.parametrize("source", ["hub", "someone/tiny"])
def test_a_repository_of_onnx_files(source, downloaded):
    for file in ("model.onnx", "model_q4.onnx", "model_q4.onnx_data"):
        Path("hub/onnx", file).touch()
    write_mlp("hub/onnx/model.onnx", external="weights.pb")
    assert not hub.has_weights(source)
    assert hub.onnx_file(source) == Path("hub/onnx/model.onnx")
    assert sorted(downloaded) == ([] if source == "hub" else ["onnx/model.onnx", "onnx/weights.pb"])
    Path("hub/onnx/model.onnx").rename("hub/onnx/encoder.onnx")
    with pytest.raises(wrapq.Error, match=r"several ONNX files.*--onnx-file.*'onnx/encoder\.onnx'"):
        hub.onnx_file(source)
    with pytest.raises(wrapq.Error, match=r"no ONNX file 'decoder\.onnx'"):
        hub.onnx_file(source, "decoder.onnx")
    assert hub.onnx_file(source, "onnx/encoder.onnx") == Path("hub/onnx/encoder.onnx")


def test_only_the_hubs_own_links_are_followed(downloaded):
    Path("blob").write_text("{}")
    link = Path("hub/tokenizer.json")
    link.symlink_to("../blob")
    assert hub.contents_of("someone/tiny", link) == b"{}"
    with pytest.raises(wrapq.Error, match="outside its folder"):
        hub.contents_of("hub", link)


def test_a_downloaded_model_is_found_offline(checkpoint, monkeypatch):
    def offline(_name):
        raise OfflineModeIsEnabled("offline mode is enabled")

    def cached(name, file):
        return str(checkpoint / file) if name == "someone/tiny" and (checkpoint / file).exists() else None

    monkeypatch.setattr("huggingface_hub.list_repo_files", offline)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", cached)
    assert hub.has_weights("someone/tiny")
    with pytest.raises(wrapq.Error, match="offline mode"):
        hub.has_weights("someone/else")
