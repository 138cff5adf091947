"""Modules that go through torch.onnx.export: their inputs, outputs and axes."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from onnx_files import Exported, assert_same, export
from torch import nn

import wrapq

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def seeded_without_gradients(no_gradients):
    torch.manual_seed(0)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 32)
        self.norm = nn.LayerNorm(32)
        self.left, self.right = nn.Linear(32, 256), nn.Linear(32, 256)
        # Channels of very different sizes and means, so that the steps divide and centre.
        self.norm.weight.data.copy_(torch.logspace(-1, 1.5, 32))
        self.norm.bias.data.normal_(std=30)
        for layer in (self.left, self.right):
            layer.weight.data.div_(self.norm.weight.data)

    def forward(self, ids, *, gain=1.0, shift=None):
        x = self.norm(self.table(ids) + torch.arange(ids.size(1)).unsqueeze(1) / 10)
        scores = (self.left(x) + self.right(x)) * gain
        return {"scores": scores if shift is None else scores + shift, "best": ids.argmax(1)}


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    return wrapq.quantize(Tagger(), "w8a8", torch.randint(30, (32, 12)).split(4))


def test_dynamic_axes_names_and_folded_norms(tagger, tmp_path):
    example = {"ids": torch.randint(30, (1, 5)), "gain": 2.0, "shift": torch.randn(256)}
    file = export(tagger, tmp_path, example=example, dynamic_axes={"ids": {0: "batch", -1: "length"}})
    assert file.shapes() == {
        "ids": ["batch", "length"],
        "shift": [256],
        "scores": ["batch", "length", 256],
        "best": ["batch"],
    }
    for shape in [(1, 12), (7, 3)]:
        inputs = {"ids": torch.randint(30, shape), "shift": torch.randn(256)}
        expected, actual = tagger(**inputs, gain=2.0), file(**inputs)
        assert_same(expected["scores"], actual["scores"])
        assert torch.equal(expected["best"], actual["best"])
    transform = wrapq.as_model(tagger).layers()[1].input_site.transform
    assert [op.kind for op in transform] == ["divide", "subtract"]
    assert not [node for node in file.model.graph.node if "transform" in " ".join(node.input)]
    assert (file.ops()["QuantizeLinear"], file.integer_products()) == (1, 2)


def test_the_same_model_gives_the_same_bytes_and_no_paths(tagger, tmp_path):
    ids = torch.randint(30, (1, 5))
    file = export(tagger, tmp_path, example=ids)
    assert file.shapes()["input"] == ["batch_size", 5]
    wrapq.export_onnx(tagger, tmp_path / "again.onnx", ids)
    assert file.path.read_bytes() == (tmp_path / "again.onnx").read_bytes()
    assert Path(__file__).name.encode() not in file.path.read_bytes()
    assert [opset.domain for opset in file.model.opset_import] == [""]


def test_a_file_tells_its_calibration_data_apart(tmp_path):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)

    def digest(batches):
        wrapq.save(wrapq.quantize(model, wrapq.Recipe(steps=[]), batches), tmp_path / "saved")
        file = export(wrapq.load(tmp_path / "saved", model), tmp_path, example=x, exporter="trace")
        metadata = {entry.key: entry.value for entry in file.model.metadata_props}
        assert torch.__version__.startswith(metadata["wrapq.torch_version"])
        return metadata["wrapq.data_digest"]

    assert digest([x, -x]) == digest([x.clone(), -x]) != digest([x, -x, x])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.layer(x))


@pytest.mark.parametrize("rows", [1, 3])
def test_a_batch_that_the_model_fixes(rows, tmp_path):
    x = torch.randn(rows, 8)
    q = wrapq.quantize(Function(lambda y: y.view(2 * rows, 4)), "w8a8", x)
    assert export(q, tmp_path, example=x).shapes() == {"input": [rows, 8], "output": [2 * rows, 4]}
    with pytest.raises(wrapq.Error, match="fixes axis 1 of 'input' at 8"):
        wrapq.export_onnx(q, tmp_path / "other.onnx", x, dynamic_axes={"input": [1]})


def test_what_cannot_be_exported_is_named(tmp_path):
    x, path = torch.randn(4, 8), tmp_path / "model.onnx"
    q = wrapq.quantize(Function(lambda y: y if y.sum() > 0 else -y), "w8a8", x)
    expected = q(x)
    with pytest.raises(wrapq.Error, match=r"torch\.onnx\.export cannot.*data-dependent"):
        wrapq.export_onnx(q, path, x)
    with pytest.raises(wrapq.Error, match=r"names 'x', and the inputs are \['input'\]"):
        wrapq.export_onnx(q, path, x, dynamic_axes={"x": [0]})
    with pytest.raises(wrapq.Error, match="has 2 axes"):
        wrapq.export_onnx(q, path, x, dynamic_axes={"input": [2]})
    with pytest.raises(wrapq.Error, match="'torch' or 'trace'"):
        wrapq.export_onnx(q, path, x, exporter="jit")
    assert not path.exists()
    assert torch.equal(q(x), expected)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_every_kind_of_wrapper(target, tmp_path):
    model = nn.Sequential(
        nn.Conv2d(3, 8, (2, 3), padding="same", padding_mode="reflect", bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, padding=1, groups=2),
        nn.ConvTranspose2d(8, 4, 3, stride=2, padding=1, output_padding=1),
        wrapq.QuantLayerNorm(nn.LayerNorm(16)),
        nn.Linear(16, 16),
        wrapq.QuantActivation("silu"),
        wrapq.QuantRMSNorm(nn.RMSNorm(16, eps=1e-3)),
        nn.Tanh(),
        wrapq.QuantIdentity(),
    ).eval()
    x = torch.randn(5, 3, 8, 8)
    q = wrapq.quantize(model, wrapq.Recipe("w8a8", target, placement="everything"), x)
    file = export(q, tmp_path, example=x[:2], optimize=target == "onnxruntime")
    assert_same(q(x), file(input=x)["output"])
    assert "BatchNormalization" not in file.ops()
    if target == "onnxruntime":
        assert (file.kernels()["QLinearConv"], file.kernels()["Relu"]) == (2, 0)


def test_a_prepared_file_is_copied_and_printed(tmp_path):
    x = torch.randn(16, 8)
    wrapq.export_onnx(wrapq.QuantLinear(nn.Linear(8, 8)), tmp_path / "float.onnx", x)
    q = wrapq.quantize(tmp_path / "float.onnx", "w8a8", x)
    twin, loaded = copy.deepcopy(q), wrapq.prepare(tmp_path / "float.onnx")
    loaded.load_state_dict(q.state_dict())
    for other in (twin, loaded):
        assert torch.equal(other(x)["output"], q(x)["output"])
    assert "weight_quantizer" in str(twin)


def test_dinov3_has_120_quantized_tensors(tmp_path):
    path = tmp_path / "dinov3.onnx"
    assert transformers.DINOv3ViTConfig().num_hidden_layers == 12
    subprocess.run(
        [sys.executable, EXAMPLES / "dinov3_tensorrt.py", "-o", path], check=True, capture_output=True
    )
    ops = Exported(path, optimize=False).ops()
    assert (ops["DequantizeLinear"], ops["QuantizeLinear"]) == (120, 48)
