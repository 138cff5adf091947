"""save and load."""

import copy
import json
import shutil

import pytest
import safetensors.torch
import torch
from hard_models import PRESETS, harden, normal, outcome, texts, with_image
from torch import nn

import wrapq

pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings("ignore:prepare")]
IDS = texts(2, seed=9)


def logits(model):
    result = model(IDS)
    return getattr(result, "logits", result)


def stored(folder):
    (file,) = folder.glob("*.safetensors")
    return safetensors.torch.load_file(file)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_loaded_model_is_the_saved_one(preset, llama, tmp_path):
    saved = wrapq.quantize(harden(llama), preset, texts())
    wrapq.save(saved, tmp_path)
    before = logits(llama)
    loaded = wrapq.load(tmp_path, llama)
    assert torch.equal(logits(loaded), logits(saved))
    assert outcome(loaded) == outcome(saved)
    assert wrapq.as_model(loaded).recipe == wrapq.Recipe(preset)
    assert torch.equal(logits(llama), before)
    assert not any(isinstance(module, wrapq.Wrapper) for module in llama.modules())
    for name, model in (("saved", saved), ("loaded", loaded)):
        wrapq.export_onnx(model, tmp_path / f"{name}.onnx")
    assert (tmp_path / "saved.onnx").read_bytes() == (tmp_path / "loaded.onnx").read_bytes()


@pytest.mark.parametrize("skip", [[], ["lm_head"], ["*.embed_tokens", "lm_head", "*.up_proj"]])
def test_the_checkpoint_holds_all_that_the_outputs_need(skip, family, make_model, tmp_path):
    saved = wrapq.quantize(make_model(family), wrapq.Recipe("w4a8", skip=skip), texts())
    wrapq.save(saved, tmp_path)
    other = make_model(family, seed=1)
    before = copy.deepcopy(other.state_dict())
    loaded = wrapq.load(tmp_path, other)
    assert torch.equal(logits(loaded), logits(saved))
    assert torch.equal(logits(loaded.to("cpu").eval()), logits(saved))
    assert all(torch.equal(tensor, before[name]) for name, tensor in other.state_dict().items())
    if family == "qwen3_vl":
        image = with_image(other, IDS)
        assert torch.equal(loaded(**image).logits, saved(**image).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_between_transformers_and_the_mapped_model(family, dtype, make_model, tmp_path):
    make_model(family).bfloat16().save_pretrained(tmp_path / "float")
    model = make_model(family).bfloat16().to(dtype)
    for source, target in ((model, tmp_path / "float"), (tmp_path / "float", model)):
        saved = wrapq.quantize(source, wrapq.Recipe("w8a8", skip=["*.0.mlp"]), texts())
        wrapq.save(saved, tmp_path / "saved")
        assert torch.equal(logits(wrapq.load(tmp_path / "saved", target)), logits(saved))
    assert len(list((tmp_path / "saved").iterdir())) == 2


def test_a_text_model_given_to_load_stays_float(checkpoint, tmp_path):
    model = wrapq.QuantTextModel.from_pretrained(checkpoint)
    before = logits(model)
    saved = wrapq.quantize(model, "w8a8", texts())
    saved.model.norm.weight.mul_(2)
    wrapq.save(saved, tmp_path)
    with torch.inference_mode():
        loaded = wrapq.load(tmp_path, model)
    assert torch.equal(logits(loaded), logits(saved))
    assert torch.equal(logits(model), before)
    verdict = wrapq.verdict(loaded)
    assert (verdict.source, verdict.grade) == ("sampled", "intact")


def test_weights_are_packed_and_nothing_is_stored_twice(llama, tmp_path):
    wrapq.save(wrapq.quantize(llama, wrapq.Recipe("w4a16", steps=[], tables=None)), tmp_path)
    tensors = stored(tmp_path)
    matrices = [name for name, tensor in tensors.items() if name.startswith("float.") and tensor.dim() > 1]
    assert [tensors[name].shape for name in matrices] == [(128, 64)]
    assert tensors["model.layers.0.mlp.up_proj.weight_quantizer.codes"].nbytes == 96 * 64 // 2


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.norm = nn.Conv1d(3, 8, 1), nn.BatchNorm1d(8)
        self.first = self.again = nn.Linear(16, 16)
        self.register_buffer("scratch", torch.ones(1), persistent=False)
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, x):
        return self.again(self.first(self.norm(self.conv(x))).relu())


def test_a_users_module_comes_back_as_it_was_trained(tmp_path):
    x = normal(40, 3, 16)
    saved = wrapq.quantize(Net(0), "w8a8", x.split(8))
    untrained = saved(x)
    with torch.enable_grad():
        saved(x).square().mean().backward()
        torch.optim.SGD(saved.parameters(), 0.1).step()
    wrapq.save(saved, tmp_path)
    assert torch.equal(wrapq.load(tmp_path, Net(1))(x), saved(x))
    assert not torch.equal(saved(x), untrained)
    assert not {"float.again.weight", "float.first.weight", "float.scratch"} & stored(tmp_path).keys()
    with pytest.raises(wrapq.Error, match="saved type"):
        wrapq.load(tmp_path, Net(0).half())
    extended = Net(0)
    extended.extra = nn.LayerNorm(4)
    with pytest.raises(wrapq.Error, match=r"has no 'extra\."):
        wrapq.load(tmp_path, extended)


def test_a_loaded_model_outlives_its_folder(llama, tmp_path):
    saved = wrapq.quantize(llama, "w4a16", texts())
    wrapq.save(saved, tmp_path / "saved")
    loaded = wrapq.load(tmp_path / "saved", llama)
    wrapq.save(loaded, tmp_path / "saved")
    again = wrapq.load(tmp_path / "saved", llama)
    shutil.rmtree(tmp_path / "saved")
    assert torch.equal(logits(loaded), logits(saved))
    assert torch.equal(logits(again), logits(saved))


@pytest.fixture
def folder(llama, tmp_path):
    wrapq.save(
        wrapq.quantize(llama, wrapq.Recipe("w8a8", steps=[], tables=None), texts()), tmp_path / "saved"
    )
    return tmp_path / "saved"


def edit(**changes):
    def apply(description, _tensors):
        description.write_text(json.dumps(json.loads(description.read_text()) | changes))

    return apply


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda description, _: shutil.rmtree(description.parent), "missing"),
        (lambda _, tensors: tensors.unlink(), "missing"),
        (lambda _, tensors: tensors.write_bytes(tensors.read_bytes()[:-100]), "safetensors"),
        (lambda description, _: description.write_text(description.read_text()[:500]), "not JSON"),
        (lambda _, tensors: safetensors.torch.save_file({"x": torch.ones(1)}, tensors), "missing"),
        (edit(version=2), "Upgrade wrapq"),
        (edit(tensors="../elsewhere.safetensors"), "in the folder itself"),
        (edit(state={}), "sites"),
    ],
)
def test_a_bad_folder_is_refused_by_name(spoil, message, folder, llama):
    spoil(folder / "wrapq.json", next(folder.glob("*.safetensors")))
    with pytest.raises(wrapq.Error, match=message) as caught:
        wrapq.load(folder, llama)
    assert str(folder) in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"num_hidden_layers": 1}, "layers.1"),
        ({"intermediate_size": 64}, "was saved as"),
        ({"attention_bias": True}, "bias"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 900.0}}, "other settings"),
    ],
)
def test_another_architecture_is_refused(changes, message, folder, make_model):
    with pytest.raises(wrapq.Error, match=message):
        wrapq.load(folder, make_model(**changes))


def test_two_tables_cannot_go_into_one(make_model, llama, tmp_path):
    recipe = wrapq.Recipe("w4a16", steps=[], tables=None)
    wrapq.save(wrapq.quantize(make_model(tie_word_embeddings=False), recipe), tmp_path)
    with pytest.raises(wrapq.Error, match="is tied"):
        wrapq.load(tmp_path, llama)


def test_misuse(folder, llama, tmp_path):
    with pytest.raises(wrapq.Error, match="not converted"):
        wrapq.save(wrapq.prepare(llama), tmp_path / "new")
    with pytest.raises(wrapq.Error, match="already prepared"):
        wrapq.load(folder, wrapq.prepare(llama))
    with pytest.raises(wrapq.Error, match="cannot write"):
        wrapq.save(wrapq.load(folder, llama), folder / "wrapq.json")
    assert not (tmp_path / "new").exists()
