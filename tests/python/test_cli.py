"""The wrapq command, and the demo's script."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError

import wrapq
from wrapq.cli import main


@pytest.fixture(autouse=True)
def workspace(checkpoint, tmp_path, monkeypatch, make_ids):
    shutil.copytree(checkpoint, tmp_path / "model")
    (tmp_path / "text.txt").write_text(" ".join(f"w{index}" for index in make_ids(1, 512)[0].tolist()))
    monkeypatch.chdir(tmp_path)


def quantize(capsys, *arguments):
    assert main(["quantize", "model", "-o", "out/model.onnx", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def exported_logits(ids):
    session = onnxruntime.InferenceSession("out/model.onnx")
    batch, length = ids.shape
    known = {
        "input_ids": ids.numpy(),
        "attention_mask": np.ones((batch, length), np.int64),
        "position_ids": np.tile(np.arange(length), (batch, 1)),
    }
    past = np.zeros((batch, 2, 0, 16), np.float32)
    return session.run(
        ["logits"], {value.name: known.get(value.name, past) for value in session.get_inputs()}
    )[0]


def test_the_file_is_the_one_that_the_library_writes(capsys, make_ids, llama, sqnr):
    result = quantize(capsys, "--calibration", "text.txt", "--samples", "3")
    assert result["calibration"] == {"source": "text.txt", "samples": 3}
    assert result["bytes"] == Path("out/model.onnx").stat().st_size
    wrapq.export_onnx(wrapq.quantize("model", "w8a8", make_ids(1, 512).split(128, 1)[:3]), "library.onnx")
    assert Path("library.onnx").read_bytes() == Path("out/model.onnx").read_bytes()
    assert 22 < sqnr(llama(make_ids()).logits, exported_logits(make_ids())) < 70


def test_no_tokenizer_is_needed_without_text(capsys, make_ids):
    Path("model/tokenizer.json").unlink()
    Path("batches").mkdir()
    np.savez("batches/0.npz", input_ids=make_ids().numpy())
    assert quantize(capsys, "--samples", "2")["calibration"] == {"source": None, "samples": 2}
    assert quantize(capsys, "--calibration", "batches")["calibration"] == {"source": "batches", "samples": 1}
    assert main(["quantize", "model", "-o", "x.onnx", "--calibration", "text.txt"]) == 2
    assert "tokenizer.json' is missing" in capsys.readouterr().err


def test_options_change_the_recipe(capsys):
    Path("recipe.json").write_text(wrapq.Recipe("w4a16", skip=["lm_head"]).to_json())
    result = quantize(
        capsys, "--recipe", "recipe.json", "--skip", "*.up_proj", "--skip", "*.o_proj", "--steps", "none"
    )
    assert (result["recipe"]["preset"], result["calibration"]) == ("w4a16", None)
    assert result["recipe"]["skip"] == ["lm_head", "*.up_proj", "*.o_proj"]
    recipe = quantize(capsys, "--target", "tensorrt", "--calibration", "text.txt")["recipe"]
    assert wrapq.Recipe.from_json(json.dumps(recipe)) == wrapq.Recipe("w8a8", target="tensorrt")


def test_length_fixes_the_shapes(capsys):
    quantize(capsys, "--calibration", "text.txt", "--length", "8")
    assert onnxruntime.InferenceSession("out/model.onnx").get_inputs()[0].shape == [1, 8]


def test_names_are_not_read_as_markup(capsys):
    Path("text.txt").rename("[bold]text.txt")
    assert main(["quantize", "model", "-o", "[/red]/a.onnx", "--calibration", "[bold]text.txt"]) == 0
    out, err = capsys.readouterr()
    assert "[bold]text.txt" in out
    assert "[/red]/a.onnx" in out
    assert "running steps" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model", "-o/--output"),
        ("./absent -o x.onnx", "no folder './absent'"),
        ("float.onnx -o x.onnx", "float.onnx"),
        ("model/config.json -o x.onnx", "is a file"),
        ("gpt2 -o x.onnx", "neither model.safetensors nor an ONNX file"),
        ("model -o model", "is a folder"),
        ("model -o text.txt/x.onnx", "cannot write"),
        ("model -o model/model.safetensors", "overwrite an input"),
        ("model -o ./text.txt --calibration text.txt", "overwrite an input"),
        ("model -o x.onnx --recipe w8a9", "w8a9"),
        ("model -o x.onnx --recipe text.txt", "text.txt"),
        ("model -o x.onnx --target tensorflow", "tensorflow"),
        ("model -o x.onnx --steps polish", "polish"),
        ("model -o x.onnx --skip [/red]", "[/red]"),
        ("model -o x.onnx --samples 0", "--samples"),
        ("model -o x.onnx --length many", "--length"),
        ("model -o x.onnx --column text", "--column"),
        ("model -o x.onnx --tokenizer model", "--tokenizer"),
        ("model -o x.onnx --provider cpu", "--provider"),
        ("model -o x.onnx --calibration absent.txt", "absent.txt"),
        ("model -o x.onnx --calibration model", "no .npz file"),
        ("model -o new/x.onnx --calibration foreign.npz", "token id 5000"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(arguments, cause, capsys):
    Path("gpt2").mkdir()
    Path("gpt2/config.json").write_text('{"model_type": "gpt2"}')
    np.savez("foreign.npz", input_ids=[[5000]])
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert main(["quantize", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_name_downloads_only_what_is_needed(shard_size, llama, monkeypatch, capsys):
    llama.save_pretrained("hub/someone/tiny", max_shard_size=shard_size)
    needed = {"config.json", *(file.name for file in Path("hub/someone/tiny").glob("model*"))}
    for file in ("tokenizer.json", "consolidated.safetensors", "pytorch_model.bin"):
        Path("hub/someone/tiny", file).touch()
    Path("cache").mkdir()

    def download_file(name, file):
        if not Path("hub", name, file).exists():
            raise EntryNotFoundError("404\nNot Found")
        return shutil.copy(Path("hub", name, file), "cache")

    def list_files(name):
        if not Path("hub", name).exists():
            raise EntryNotFoundError("404\nNot Found")
        return [file.name for file in Path("hub", name).iterdir()]

    monkeypatch.setattr("huggingface_hub.list_repo_files", list_files)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    assert main(["quantize", "someone/else", "-o", "x.onnx"]) == 2
    assert capsys.readouterr().err.endswith("no list of files for it: 404 Not Found\n")
    assert main(["quantize", "someone/tiny", "-o", "x.onnx", "--recipe", "w4a16"]) == 0
    assert {file.name for file in Path("cache").iterdir()} == needed


def test_the_command_does_not_import_transformers():
    script = "import sys, wrapq.cli; sys.exit(wrapq.cli.main(sys.argv[1:]) or 'transformers' in sys.modules)"
    arguments = ["quantize", "model", "-o", "x.onnx", "--calibration", "text.txt"]
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == 0


def test_the_demo_generates_what_the_model_does(llama):
    wrapq.export_onnx(wrapq.QuantTextModel(llama), "float.onnx")
    script = Path(__file__).parents[2] / "examples" / "generate.py"
    arguments = ["float.onnx", "model", "--prompt", "w5 w9 w70", "--tokens", "6"]
    printed = subprocess.check_output([sys.executable, script, *arguments], text=True)
    expected = llama.generate(torch.tensor([[5, 9, 70]]), max_new_tokens=6)[0]
    assert printed.split() == [f"w{index}" for index in expected.tolist()]
