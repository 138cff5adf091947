"""A model and its external data replace earlier ones."""

import shutil

import pytest

from wrapq.staging import staged


def write_pair(folder, text):
    with staged(folder / "model.onnx") as draft:
        draft.write_text(text)
        draft.with_name("model.onnx_data").write_text(text)


def contents(folder):
    return {file.name: file.read_text() for file in folder.glob("model*")}


def test_no_moment_has_a_model_beside_other_data(tmp_path, monkeypatch):
    write_pair(tmp_path, "old")
    move, moments = shutil.move, []
    monkeypatch.setattr(shutil, "move", lambda *paths: (move(*paths), moments.append(contents(tmp_path))))
    write_pair(tmp_path, "new")
    assert moments == [{"model.onnx_data": "new"}, {"model.onnx_data": "new", "model.onnx": "new"}]
    assert len(list(tmp_path.iterdir())) == 2


def test_data_that_cannot_be_moved_leaves_the_earlier_pair(tmp_path, monkeypatch):
    def refuse(*_paths):
        raise PermissionError

    write_pair(tmp_path, "old")
    monkeypatch.setattr(shutil, "move", refuse)
    with pytest.raises(PermissionError):
        write_pair(tmp_path, "new")
    assert contents(tmp_path) == {"model.onnx_data": "old", "model.onnx": "old"}
    assert len(list(tmp_path.iterdir())) == 2
