"""The command's steps, verdict, checkpoint, resuming and ranks."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hard_models import PRESETS, harden, texts

import wrapq
from wrapq.cli import main

COMMAND = ["quantize", "model", "-o", "out/model.onnx", "--calibration", "text.txt"]
OUTPUT, JOURNAL = Path("out/model.onnx"), Path("out/model.onnx.resume")
TEXT, OTHER = texts(8, 128).clamp_min(4), texts(2, 128, seed=1).clamp_min(4)
# The command, in a process that is killed once the steps have finished three groups.
KILLED = """
import os, signal, sys, rich.progress, wrapq.cli

def update(self, task, completed, total):
    if completed == 3:
        os.kill(os.getpid(), signal.SIGKILL)

rich.progress.Progress.update = update
wrapq.cli.main(sys.argv[1:])
"""


def words(ids):
    return " ".join(f"w{index}" for index in ids.flatten().tolist())


@pytest.fixture(autouse=True)
def workspace(checkpoint, tmp_path, monkeypatch):
    shutil.copytree(checkpoint, tmp_path / "model")
    (tmp_path / "text.txt").write_text(words(TEXT))
    (tmp_path / "other.csv").write_text(f"id,body\n1,{words(OTHER)}\n")
    monkeypatch.chdir(tmp_path)


def quantize(capsys, *arguments):
    assert main([*COMMAND, "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_the_verdict_and_the_checkpoint_are_the_librarys(capsys):
    result = quantize(capsys, "--data", "other.csv", "--column", "body", "--save", "saved")
    model = wrapq.quantize("model", "w8a8", TEXT.split(1))
    verdict = wrapq.verdict(model, OTHER)
    assert result["verdict"] == json.loads(verdict.to_json()) | {"text": str(verdict)}
    notes = wrapq.step_notes(model)
    assert [(note["place"], note["applied"]) for note in result["steps"]["notes"]] == [
        (n.place, n.applied) for n in notes
    ]
    assert torch.equal(wrapq.load("saved", "model")(OTHER), model(OTHER))
    assert list(Path("out").iterdir()) == [OUTPUT]


@pytest.mark.parametrize(
    ("arguments", "source"),
    [
        ("", "held_out"),
        ("--samples 2", "fitted"),
        ("--steps none", "calibration"),
        ("--recipe w4a16 --steps none", "data"),
    ],
)
def test_without_data_the_verdict_takes_what_there_is(arguments, source, capsys):
    assert quantize(capsys, *arguments.split())["verdict"]["source"] == source


def test_a_model_without_a_head_or_data_has_no_verdict(make_model, capsys):
    make_model(auto_class="AutoModel").save_pretrained("bare")
    assert main(["quantize", "bare", "-o", "x.onnx", "--recipe", "w4a16", "--steps", "none"]) == 0
    assert "No verdict" in capsys.readouterr().out


def test_a_damaged_model_is_written_and_called_damaged(llama, capsys):
    harden(llama).save_pretrained("model")
    assert main([*COMMAND, "--recipe", "w4a8", "--steps", "none"]) == 0
    assert "The model is damaged" in capsys.readouterr().out
    assert OUTPUT.is_file()
    assert main(COMMAND) == 0
    printed = capsys.readouterr().out
    assert "The model is intact" in printed
    assert "smooth        applied at" in printed


@pytest.mark.parametrize("preset", PRESETS)
def test_any_preset_takes_an_8_bit_cache(preset, capsys):
    assert (
        quantize(capsys, "--recipe", preset, "--kv-cache", "int8", "--save", "saved")["verdict"]["grade"]
        != "damaged"
    )
    quantizers = wrapq.quantizers(wrapq.load("saved", "model"))
    assert {
        quantizers[f"model.layers.1.self_attn.{part}_quantizer"].spec.format for part in ("key", "value")
    } == {"int8"}
    onnx.checker.check_model(OUTPUT, full_check=True)


def test_a_recipe_file_follows_the_target(capsys):
    Path("recipe.json").write_text(wrapq.Recipe("w8a8").to_json())
    assert (
        quantize(capsys, "--recipe", "recipe.json", "--target", "tensorrt")["recipe"]["inputs"]["format"]
        == "int8"
    )


def test_a_killed_run_resumes_to_the_same_bytes(capsys):
    assert quantize(capsys, "--recipe", "w4a8")["resumed"] == 0
    expected = OUTPUT.read_bytes()
    OUTPUT.unlink()
    assert (
        subprocess.run([sys.executable, "-c", KILLED, *COMMAND, "--recipe", "w4a8"]).returncode
        == -signal.SIGKILL
    )
    assert list(Path("out").iterdir()) == [JOURNAL]
    # A slip of the keyboard must not cost the finished work.
    np.savez("foreign.npz", input_ids=[[5000]])
    assert main([*COMMAND, "--calibration", "foreign.npz"]) == 2
    assert main([*COMMAND, "--recipe", "w4a8"]) == 0
    assert "Resumed an earlier run, which had finished 3 groups" in capsys.readouterr().out
    assert OUTPUT.read_bytes() == expected
    assert list(Path("out").iterdir()) == [OUTPUT]


def test_a_failed_write_keeps_the_steps_work(capsys, monkeypatch):
    def disk_full(*_arguments, **_options):
        raise wrapq.Error("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(wrapq, "export_onnx", disk_full)
        assert main(COMMAND) == 2
    assert quantize(capsys)["resumed"] == 8


def test_only_the_journals_own_files_are_deleted(capsys):
    JOURNAL.mkdir(parents=True)
    (JOURNAL / "mine.safetensors").touch()
    quantize(capsys)
    assert list(JOURNAL.iterdir()) == [JOURNAL / "mine.safetensors"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model --data absent.txt", "absent.txt"),
        ("model --data foreign.npz", "--data 'foreign.npz': the token id 5000"),
        ("model --data padding.npz", "only padding"),
        ("model --data other.csv -o other.csv", "overwrite an input"),
        ("model --kv-cache int9x", "int9x"),
        ("broken --length 9000", "8192"),
        ("broken --recipe npu --target tensorrt", "no integer of more than 8 bits"),
        ("model --calibration positions.npz", "3 rows of position_ids for 2"),
        ("model --save text.txt", "not a folder"),
        ("model --save new/x.onnx/saved", "both the output file and a folder"),
        ("model -o taken.onnx", "no folder"),
        ("broken", "NaN"),
    ],
)
def test_a_refusal_leaves_nothing_behind(arguments, cause, llama, capsys):
    np.savez("foreign.npz", input_ids=[[5000]])
    np.savez("padding.npz", input_ids=[[5]], attention_mask=[[0]])
    np.savez("positions.npz", input_ids=[[5], [6]], position_ids=[[0]] * 3)
    Path("taken.onnx.resume").touch()
    shutil.copytree("model", "broken")
    llama.model.layers[1].input_layernorm.weight.data[0] = torch.nan
    llama.save_pretrained("broken")
    capsys.readouterr()
    before = set(Path().rglob("*"))
    assert main(["quantize", "-o", "new/x.onnx", "--calibration", "text.txt", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert set(Path().rglob("*")) == before


def test_under_torchrun_one_rank_reports(capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    alone = quantize(capsys, "--data", "text.txt")["verdict"]
    OUTPUT.unlink()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    command = [*torchrun, "-m", "--", "wrapq", *COMMAND, "--data", "text.txt", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["verdict"]["kl"] == pytest.approx(alone["kl"], rel=0.25)
    assert done.stderr.count("running steps") == 1
    assert list(Path("out").iterdir()) == [OUTPUT]
