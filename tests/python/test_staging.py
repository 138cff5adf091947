"""A model and its external data replace earlier ones."""

import itertools
from pathlib import Path

import pytest

from wrapq.staging import staged

MODEL, DATA = "model.onnx", "model.onnx_data"


def write_pair(folder, text):
    with staged(folder / MODEL) as draft:
        draft.write_text(text)
        draft.with_name(DATA).write_text(text)


def contents(folder):
    return {file.name: file.read_text() for file in folder.glob("model*")}


def test_no_moment_has_a_model_beside_other_data(tmp_path, monkeypatch):
    write_pair(tmp_path, "old")
    rename, moments = Path.replace, []
    monkeypatch.setattr(Path, "replace", lambda *paths: (rename(*paths), moments.append(contents(tmp_path))))
    write_pair(tmp_path, "new")
    assert moments == [{DATA: "old"}, {DATA: "new"}, {DATA: "new", MODEL: "new"}]
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(("renames", "left"), [(1, "old"), (2, "new"), (3, "new")])
def test_ctrl_c_leaves_one_pair(renames, left, tmp_path, monkeypatch):
    write_pair(tmp_path, "old")
    rename, count = Path.replace, itertools.count(1)

    def interrupted(*paths):
        rename(*paths)
        if next(count) == renames:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_pair(tmp_path, "new")
    assert contents(tmp_path) == {DATA: left, MODEL: left}
