"""The files that an export leaves."""

import onnx
import pytest
import torch
from onnx_files import Exported, export

import wrapq


@pytest.fixture
def quantized(llama, make_ids):
    return wrapq.quantize(llama, "w8a8", [make_ids()])


def test_file_says_how_it_was_made(quantized, tmp_path):
    model = export(quantized, tmp_path).model
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert wrapq.Recipe.from_json(metadata["wrapq.recipe"]) == wrapq.Recipe("w8a8")
    assert (metadata["wrapq.version"], metadata["wrapq.format_version"]) == (wrapq.__version__, "1")
    assert (model.ir_version, [(o.domain, o.version) for o in model.opset_import]) == (10, [("", 21)])


def test_nodes_are_named_after_modules_and_all_used(quantized, tmp_path):
    graph = export(quantized, tmp_path).model.graph
    names = [node.name for node in graph.node]
    assert "model.layers.1.mlp.down_proj/MatMul" in names
    assert len(set(names)) == len(names)
    read = {name for node in graph.node for name in node.input} | {output.name for output in graph.output}
    assert all(node.output[0] in read for node in graph.node)
    assert all(tensor.name in read for tensor in graph.initializer)


def test_same_model_gives_same_bytes(llama, quantized, make_ids, tmp_path):
    first = wrapq.export_onnx(quantized, tmp_path / "first.onnx")
    wrapq.export_onnx(wrapq.quantize(llama, "w8a8", [make_ids()]), tmp_path / "second.onnx")
    assert (first.files, first.bytes) == ([tmp_path / "first.onnx"], (tmp_path / "first.onnx").stat().st_size)
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()


def test_export_leaves_the_model_as_it_was(quantized, make_ids, tmp_path):
    with torch.no_grad():
        before = quantized(make_ids()).logits
        wrapq.export_onnx(quantized, tmp_path / "model.onnx")
        assert torch.equal(quantized(make_ids()).logits, before)


def test_weights_go_to_external_data_past_the_limit(quantized, make_ids, tmp_path):
    whole = export(quantized, tmp_path)
    size = whole.path.stat().st_size
    assert len(wrapq.export_onnx(quantized, tmp_path / "fits.onnx", max_file_bytes=size).files) == 1

    result = wrapq.export_onnx(quantized, tmp_path / "a" / "big.onnx", max_file_bytes=size - 1)
    assert [file.name for file in result.files] == ["big.onnx", "big.onnx_data"]
    assert result.bytes == sum(file.stat().st_size for file in result.files)
    split = Exported((tmp_path / "a").rename(tmp_path / "moved") / "big.onnx")
    external = [t for t in split.initializers().values() if t.data_location == onnx.TensorProto.EXTERNAL]
    assert sum(tensor.name.endswith(".codes") for tensor in external) == 15
    assert all(onnx.external_data_helper.ExternalDataInfo(tensor).offset % 4096 == 0 for tensor in external)
    assert torch.equal(split.decode(make_ids())["logits"], whole.decode(make_ids())["logits"])


def test_interrupted_export_keeps_the_old_file(quantized, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")

    def stop_halfway(stage, done, total):
        if done > total // 2:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        wrapq.export_onnx(quantized, path, max_file_bytes=1, progress=stop_halfway)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_unconverted_model_is_refused(llama, tmp_path):
    with pytest.raises(wrapq.Error, match="not converted"):
        wrapq.export_onnx(wrapq.prepare(llama), tmp_path / "model.onnx")
