"""The command on ONNX files and on models that it exports first: results, the report, and compare."""

import csv
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.numpy_helper import to_array
from small_models import (
    folder_contents,
    uniform,
    write_batches,
    write_bert,
    write_graph,
    write_image_processor,
    write_images,
    write_mlp,
    write_sentences,
    write_word_tokenizer,
)

import wrapq
from wrapq.cli import main
from wrapq.data import read_batches

OUTPUT = Path("out/model.onnx")
COMMAND = ["quantize", "float.onnx", "-o", str(OUTPUT), "--calibration", "batches"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mlp("float.onnx")
    write_batches("batches")


def result_of(capsys, *arguments):
    capsys.readouterr()
    assert main([*arguments, "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def quantize(capsys, *arguments):
    return result_of(capsys, *COMMAND, *arguments)


def output_of(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


def scales(path):
    graph = onnx.load(path).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    return [
        to_array(constants[node.input[1]]) for node in graph.node if node.op_type.endswith("uantizeLinear")
    ]


def test_the_file_is_the_one_that_the_library_writes(capsys, sqnr):
    result = quantize(capsys, "--samples", "6")
    batches = read_batches("batches", "float.onnx", samples=6)
    wrapq.export_onnx(wrapq.quantize("float.onnx", "w8a8", batches), "library.onnx")
    assert OUTPUT.read_bytes() == Path("library.onnx").read_bytes()
    assert list(Path("out").iterdir()) == [OUTPUT]
    assert result["calibration"] == {"source": "batches", "samples": 6}
    assert (result["bytes"], result["float_bytes"]) == (
        OUTPUT.stat().st_size,
        Path("float.onnx").stat().st_size,
    )
    x = uniform(16, 64, seed=1)
    assert 28 < sqnr(output_of("float.onnx", x=x), output_of(OUTPUT, x=x)) < 70
    speed = result["speed"]
    assert speed["speedup"] == pytest.approx(speed["float_ms"] / speed["quantized_ms"])
    assert (speed["provider"], speed["shapes"]) == ("CPUExecutionProvider", {"x": [29, 64]})


def test_the_terminal_shows_the_summary(capsys):
    assert main([*COMMAND, "--skip", "second"]) == 0
    printed = capsys.readouterr().out
    for part in (
        "MatMul   UINT8(1)",
        "Left in float, 1 node",
        "Verdict: The model is intact",
        "Size:",
        "Speed:",
    ):
        assert part in printed


def test_json_tells_of_every_node(capsys):
    result = quantize(capsys, "--skip", "second")
    nodes = {node["name"]: node for node in result["nodes"]}
    first, second = nodes["first"], nodes["second"]
    assert (first["activation"], first["weights"], first["float_reason"]) == ("UINT8", "INT8", None)
    assert first["kernel"] in ("MatMulIntegerToFloat", "QGemm")
    assert len(first["tensors"]) >= 2
    assert 30 < first["sqnr_db"] == min(tensor["sqnr_db"] for tensor in first["tensors"]) < 70
    assert (second["weights"], second["sqnr_db"], second["kernel"]) == ("", None, "MatMul")
    assert "skip" in second["float_reason"]
    assert result["kernels"]["CPUExecutionProvider"][first["kernel"]] == 1


def test_no_verdict_measures_nothing(capsys):
    result = quantize(capsys, "--no-verdict", "--steps", "none")
    assert (result["verdict"], result["speed"]) == (None, None)
    assert {"verdict", "measure the speed"}.isdisjoint(result["stages"][-1]["parts"])


def test_without_data_weights_are_still_rounded(capsys):
    assert main(["quantize", "float.onnx", "-o", "x.onnx", "--recipe", "w4a16", "--steps", "none"]) == 0
    assert "No verdict: it needs --data.\nNo speed: it needs --data." in capsys.readouterr().out
    assert Path("x.onnx").stat().st_size < Path("float.onnx").stat().st_size / 3


def test_a_model_that_gives_only_labels_is_written_without_a_verdict(capsys):
    text = "(float[N, 64] x) => (int64[N, 1] y) { h = MatMul(x, w)  y = ArgMax<axis = 1>(h) }"
    write_graph("float.onnx", text, w=uniform(64, 8))
    assert quantize(capsys)["not_measured"] == {"verdict": "the model has no float output"}
    x = uniform(100, 64)
    assert (output_of("float.onnx", x=x) == output_of(OUTPUT, x=x)).mean() > 0.9


def test_options_reach_the_scales(capsys):
    recipe = quantize(capsys, "--observer", "mse", "--placement", "everything", "--power-of-two")["recipe"]
    assert (recipe["placement"], recipe["inputs"]["observer"]) == ("everything", "mse")
    assert recipe["weights"]["observer"] == "minmax"
    assert set(np.concatenate([np.frexp(scale)[0].ravel() for scale in scales(OUTPUT)])) == {0.5}
    result = quantize(capsys, "--target", "tensorrt", "--float16-scales")
    assert {scale.dtype for scale in scales(OUTPUT)} == {np.dtype(np.float16)}
    assert (result["speed"], result["kernels"]) == (None, None)
    assert "--provider" in result["not_measured"]["speed"]


def read_tables(path):
    tables = [[]]
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        for row in csv.reader(file):
            tables[-1].append(row) if row else tables.append([])
    return tables


def hundredths(cells):
    return sum(round(100 * float(cell)) for cell in cells)


def test_the_report(capsys):
    text = """(float[N, 64] x) => (float[N, 8] y) {
        i = Reshape(x, shape)  c = Conv(i, w, b)  f = Flatten(c)  h = MatMul(f, w1)  t = Tanh(h)  y = MatMul(t, w2) }"""
    weights = {"w": uniform(8, 4, 3, 3), "b": uniform(8), "w1": uniform(32, 32), "w2": uniform(32, 8)}
    write_graph("float.onnx", text, shape=np.array([-1, 4, 4, 4]), **weights)
    result = quantize(capsys, "--steps", "none", "--report", "reports/a.csv")
    (title, header, *stages, total), nodes, counts = read_tables("reports/a.csv")
    assert title[0] == "float.onnx quantization info"
    assert header == ["quantization stage", "time consumed(s)", "sub stage", "time consumed(s)"]
    assert total == ["e2e", f"{result['seconds']:.2f}"]
    assert hundredths(row[1] for row in stages if row[0]) == hundredths(total[1:]) > 0
    assert hundredths(row[3] for row in stages if not row[0]) == hundredths(total[1:])
    assert [row for row in nodes if row[3]] == [
        ["Node Name", "Op Type", "Activation", "Weights", "Bias"],
        ["Conv_1", "Conv", "UINT8", "INT8", "INT32"],
        ["MatMul_3", "MatMul", "UINT8", "INT8", ""],
        ["MatMul_5", "MatMul", "UINT8", "INT8", ""],
    ]
    assert result["nodes"][0]["kernel"] == "QLinearConv"
    assert [row for row in counts if row[2]] == [
        ["Op Type", "Activation", "Weights", "Bias"],
        ["Conv", "UINT8(1)", "INT8(1)", "INT32(1)"],
        ["MatMul", "UINT8(2)", "INT8(2)", ""],
    ]


@pytest.mark.parametrize("name", ["=SUM(A1)", "@cmd", " +1", "a;=SUM(A1)", 'größe, "1"\n'])
def test_a_nodes_name_stays_text(name, capsys):
    write_mlp("float.onnx", name)
    quantize(capsys, "--steps", "none", "--no-verdict", "--report", "a.csv")
    assert read_tables("a.csv")[1][1][0] == (name if name[0].isalpha() else f"'{name}")
    if ";" in name:
        assert f'"{name}"' in Path("a.csv").read_text(encoding="utf-8-sig")


def test_a_known_decoder_has_a_report_too(checkpoint, capsys):
    result_of(capsys, "quantize", str(checkpoint), "-o", "x.onnx", "--steps", "none", "--report", "a.csv")
    _, nodes, _ = read_tables("a.csv")
    assert sum(row[2:4] == ["UINT8", "INT8"] for row in nodes) == 2 * 7


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o float.onnx", "overwrite an input"),
        ("-o batches/../float.onnx", "overwrite an input"),
        ("-o link.onnx", "overwrite an input"),
        ("-o hard.onnx", "overwrite an input"),
        ("-o mirror/float.onnx", "overwrite an input"),
        ("-o big.onnx_data", "overwrite an input"),
        ("-o big.onnx", "'big.onnx_data' would overwrite an input"),
        ("-o batches/7.npz --samples 2", "overwrite an input"),
        ("-o loop.onnx", "cannot write"),
        ("--report link.onnx", "overwrite an input"),
        ("--report big.onnx_data", "overwrite an input"),
        ("--report out/model.onnx", "overwrite each other"),
        ("--report out", "overwrite each other"),
        ("--report batches", "is a folder"),
        ("--provider abacus", "no provider 'abacus'"),
        ("--observer median", "median"),
        ("--observer mse --recipe w4a16", "rounds none"),
        ("--placement anywhere", "anywhere"),
        ("--kv-cache int8", "--kv-cache"),
        ("--preprocessor batches", "--preprocessor"),
        ("--length 8", "--length"),
        ("--onnx-file model.onnx", "--onnx-file"),
        ("--no-verdict --data batches", "--no-verdict"),
        ("--skip absent", "absent"),
        ("--calibration late", "9.npz' gives the input 'x' a NaN"),
        ("--calibration late --steps none", "9.npz' gives the input 'x' a NaN"),
        ("--data late", "9.npz' gives the input 'x' a NaN"),
        ("--calibration text.txt", "takes no token ids"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(arguments, cause, capsys):
    write_mlp("float.onnx", external="big.onnx_data")
    Path("link.onnx").symlink_to("float.onnx")
    Path("loop.onnx").symlink_to("loop.onnx")
    Path("hard.onnx").hardlink_to("float.onnx")
    Path("mirror").symlink_to(".")
    shutil.copytree("batches", "late")
    np.savez("late/9.npz", x=np.full((2, 64), math.nan))
    write_sentences("text.txt")
    before = folder_contents()
    assert main([*COMMAND, *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert folder_contents() == before


def test_a_static_recipe_asks_for_data(capsys):
    assert main(["quantize", "float.onnx", "-o", "x.onnx"]) == 2
    assert "--calibration" in capsys.readouterr().err


def test_a_file_that_does_not_load_replaces_nothing(capfd, monkeypatch):
    export = wrapq.export_onnx

    def export_badly(model, path, **options):
        written = export(model, path, **options)
        Path(path).write_bytes(Path(path).read_bytes().replace(b"MatMul", b"MatMol"))
        return written

    monkeypatch.setattr(wrapq, "export_onnx", export_badly)
    OUTPUT.parent.mkdir()
    OUTPUT.write_text("an earlier result")
    before = folder_contents()
    assert main([*COMMAND, "--steps", "none", "--report", "a.csv"]) == 2
    [line] = capfd.readouterr().err.splitlines()
    assert "cannot load the quantized model" in line
    assert "MatMol" in line
    assert folder_contents() == before


def test_external_data_moves_with_its_model_and_links_stay(capsys, monkeypatch, sqnr):
    export = wrapq.export_onnx
    monkeypatch.setattr(
        wrapq, "export_onnx", lambda *given, **options: export(*given, **options, max_file_bytes=1)
    )
    assert quantize(capsys)["files"] == ["out/model.onnx", "out/model.onnx_data"]
    x = uniform(16, 64)
    assert sqnr(output_of("float.onnx", x=x), output_of(OUTPUT, x=x)) > 28
    Path("kept.csv").touch(0o600)
    Path("link.csv").symlink_to("kept.csv")
    quantize(capsys, "--report", "link.csv")
    assert Path("link.csv").is_symlink()
    assert (len(read_tables("kept.csv")), Path("kept.csv").stat().st_mode & 0o777) == (3, 0o600)


def test_a_checkpoint_gives_the_files_outputs(capsys, sqnr):
    quantize(capsys, "--save", "saved")
    x = uniform(16, 64)
    assert sqnr(wrapq.load("saved", "float.onnx")(x=x)["y"], output_of(OUTPUT, x=x)) > 50


def test_a_fixed_batch_size(capsys, sqnr):
    write_mlp("float.onnx", batch=10)
    assert quantize(capsys)["speed"]["shapes"] == {"x": [10, 64]}
    x = uniform(10, 64)
    assert sqnr(output_of("float.onnx", x=x), output_of(OUTPUT, x=x)) > 28


def test_a_folder_of_images(capsys):
    text = "(float[N, 3, 16, 16] image) => (float[N, 8, 14, 14] y) { y = Conv(image, w) }"
    write_graph("float.onnx", text, w=uniform(8, 3, 3, 3))
    write_images("images")
    write_image_processor("elsewhere")
    result = quantize(capsys, "--calibration", "images", "--preprocessor", "elsewhere")
    assert (result["calibration"]["samples"], result["verdict"]["grade"]) == (6, "intact")


def test_a_folder_with_only_an_onnx_file_and_its_tokenizer(capsys):
    text = "(int64[N, T] input_ids) => (float[N, T, 32] y) { e = Gather(table, input_ids)  y = MatMul(e, w) }"
    write_graph("repository/onnx/model.onnx", text, table=uniform(64, 32), w=uniform(32, 32))
    write_word_tokenizer("repository")
    write_sentences("text.txt")
    for model in ("repository", "repository/onnx/model.onnx"):
        result = result_of(capsys, "quantize", model, "-o", "x.onnx", "--calibration", "text.txt")
        assert (result["calibration"]["samples"], result["verdict"]["grade"]) == (12, "intact")
    for output in ("repository/onnx/model.onnx", "repository/tokenizer.json"):
        assert main(["quantize", "repository", "-o", output, "--calibration", "text.txt"]) == 2
        assert "overwrite an input" in capsys.readouterr().err


def test_a_model_of_transformers_is_exported_first(capsys, sqnr):
    model = write_bert("bert", "BertModel")
    write_sentences("text.txt")
    result = result_of(capsys, "quantize", "bert", "-o", "x.onnx", "--calibration", "text.txt")
    assert "export to ONNX" in result["stages"][0]["parts"]
    assert result["warnings"] == []
    ids = np.arange(4, 24).reshape(2, 10)
    found = output_of("x.onnx", input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=0 * ids)
    assert 25 < sqnr(model(torch.tensor(ids)).last_hidden_state, found) < 70
    compared = result_of(capsys, "compare", "bert", "x.onnx", "--data", "text.txt")
    assert 25 < compared["comparison"]["sqnr_db"] < 70


def test_arrays_need_no_slow_imports():
    slow = "{'transformers', 'huggingface_hub', 'onnxscript', 'PIL', 'tokenizers'}"
    script = f"import sys, wrapq.cli; sys.exit(wrapq.cli.main(sys.argv[1:]) or sorted({slow} & set(sys.modules)) or 0)"
    assert subprocess.run([sys.executable, "-c", script, *COMMAND, "--json"]).returncode == 0


def test_compare(capsys, sqnr):
    quantize(capsys)
    write_batches("other", 3, seed=1)
    command = ["compare", "float.onnx", str(OUTPUT), "--data", "other", "--samples", "2"]
    result = result_of(capsys, *command)
    x = np.concatenate([np.load(f"other/{index}.npz")["x"] for index in range(2)])
    expected = sqnr(output_of("float.onnx", x=x), output_of(OUTPUT, x=x))
    assert result["comparison"]["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert (result["data"]["samples"], result["bytes"]) == (2, OUTPUT.stat().st_size)
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert result["comparison"]["text"] in printed
    assert "Speed:" in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("float.onnx float.onnx", "--data"),
        ("float.onnx absent.onnx --data batches", "absent.onnx"),
        ("float.onnx batches/0.npz --data batches", "0.npz"),
        ("float.onnx renamed.onnx --data batches", "takes ['x'], and 'renamed.onnx' takes ['z']"),
        ("float.onnx wider.onnx --data batches", "shape"),
    ],
)
def test_compare_refuses(arguments, cause, capsys):
    write_graph("renamed.onnx", "(float[N, 64] z) => (float[N, 64] y) { y = Relu(z) }")
    write_graph("wider.onnx", "(float[N, 64] x) => (float[N, 64] y) { y = Relu(x) }")
    assert main(["compare", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
