"""What `wrapq variants` does with broken files, a broken slimmer and a crash, and the inputs that it makes up."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.numpy_helper import from_array, to_array
from small_models import CLS, uniform, write_batches, write_graph, write_json, write_mlp, write_word_tokenizer
from variant_runs import FLAT, QUICK, by_mode, run_variants, write_merged_decoder

import wrapq
from wrapq.publishing.checks import Reference
from wrapq.publishing.isolation import Runtime
from wrapq.publishing.outline import outline_of
from wrapq.publishing.trials import Hints


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mlp("in/model.onnx")


@pytest.fixture
def spoil(monkeypatch):
    """spoil(change, *modes) has `change` called on the path of each file of these modes, once it is written."""
    write = wrapq.Variants.write

    def install(change, *modes):
        def spoiled(variants, mode, path):
            written = write(variants, mode, path)
            if mode in modes:
                change(path)
            return written

        monkeypatch.setattr(wrapq.Variants, "write", spoiled)

    return install


def editing(change):
    def edit(path):
        model = onnx.load(path)
        change(model.graph)
        onnx.save(model, path)

    return edit


def shuffle_largest(graph):
    tensor = max(graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    array = to_array(tensor)
    shuffled = np.random.default_rng(0).permutation(array.ravel()).reshape(array.shape)
    tensor.CopyFrom(from_array(shuffled, tensor.name))


def appending(op_type, *constants, domain=""):
    """One more node before the output."""

    def change(graph):
        graph.node[-1].output[0] = "before"
        names = [f"added{index}" for index in range(len(constants))]
        graph.initializer.extend(map(from_array, map(np.asarray, constants), names))
        graph.node.append(onnx.helper.make_node(op_type, ["before", *names], ["y"], domain=domain))

    return editing(change)


def rename_output(graph):
    graph.node[-1].output[0] = graph.output[0].name = "z"


def test_wrong_weights_fail_in_every_mode(capsys, spoil):
    spoil(editing(shuffle_largest), *wrapq.VARIANT_SUFFIXES)
    result = run_variants(capsys, *FLAT, "--skip_onnxslim", status=1)
    assert ["SQNR" in variant["reason"] for variant in by_mode(result).values()] == [True] * 7
    assert not Path("out").exists()
    assert not list(Path().rglob(".wrapq-*"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:99]), "checker"),
        (editing(lambda graph: graph.node.reverse()), "checker"),
        (appending("Absent", domain="com.microsoft"), "cannot run it"),
        (appending("Sqrt"), "NaN"),
        (appending("Tile", np.int64([2, 1])), "shape"),
        (editing(rename_output), "outputs are not the float model's"),
    ],
)
def test_a_broken_file_replaces_nothing_and_stops_nothing(capsys, spoil, change, reason):
    Path("out").mkdir()
    Path("out/model_q4.onnx").write_text("earlier")
    spoil(change, "q4")
    variants = by_mode(run_variants(capsys, *QUICK, "q4", "bnb4", status=1))
    assert reason in variants["q4"]["reason"]
    assert ".wrapq-" not in variants["q4"]["reason"]
    assert variants["q4"]["kept"]
    assert variants["bnb4"]["status"] == "added"
    assert Path("out/model_q4.onnx").read_text() == "earlier"
    assert len(list(Path("out").iterdir())) == 2


def test_a_crash_in_another_runtime_fails_only_that_file(capsys):
    python = Path("python").absolute()
    python.write_text(
        f"""#!/bin/sh
job=$(cat)
case "$job" in *model_int8.onnx*) ulimit -c 0; kill -SEGV $$;; esac
printf %s "$job" | "{sys.executable}" "$@"
"""
    )
    python.chmod(0o755)
    result = run_variants(capsys, *QUICK, "int8", "q4", "--check_with", str(python), status=1)
    assert "crashed (Segmentation fault)" in by_mode(result)["int8"]["reason"]
    assert [file.name for file in Path("out").iterdir()] == ["model_q4.onnx"]


def test_a_fault_on_only_the_branch_with_a_past_is_found(capsys, spoil):
    write_merged_decoder("in/model.onnx")
    result = run_variants(capsys, *FLAT)
    situations = [trial["situation"] for trial in result["sources"][0]["trials"]]
    assert situations == ["use_cache_branch false", "use_cache_branch true"]

    spoil(lambda path: write_merged_decoder(path, gain_with_past=-1), "q4")
    variant = by_mode(run_variants(capsys, *QUICK, "q4", status=1))["q4"]
    assert "'logits' with use_cache_branch true" in variant["reason"]


def test_a_branch_that_the_data_leaves_out_gets_made_up_inputs(capsys):
    write_merged_decoder("in/model.onnx")
    ids, past = np.ones((1, 5), np.int64), {"past_key_values.0.key": np.zeros((1, 0, 64))}
    np.savez("batch.npz", input_ids=ids, attention_mask=ids, use_cache_branch=[False], **past)
    trials = run_variants(capsys, *QUICK, "q8", "--data", "batch.npz")["sources"][0]["trials"]
    assert [(trial["made_up"], trial["situation"]) for trial in trials] == [
        (False, "use_cache_branch false"),
        (True, "use_cache_branch true"),
    ]


@pytest.mark.parametrize(
    ("body", "remark"),
    [
        ("raise ValueError('no such pattern')", "onnxslim failed: no such pattern"),
        ("os.abort()", "onnxslim failed: it crashed"),
        ("shutil.copy('invalid.onnx', output)", "checker refuses"),
        ("shutil.copy('changed.onnx', output)", "SQNR of 40.0 dB, below 60"),
    ],
)
def test_a_bad_slimmed_graph_gives_way_to_the_original(capsys, monkeypatch, body, remark):
    for name, factor in (("invalid.onnx", np.int64(1)), ("changed.onnx", np.float32(1.01))):
        appending("Mul", factor)(shutil.copy("in/model.onnx", name))
    Path("onnxslim.py").write_text(f"import os, shutil\ndef slim(model, output, **options): {body}\n")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    result = run_variants(capsys, *FLAT, "--modes", "fp16")
    assert not result["sources"][0]["slimmed"]
    assert remark in result["sources"][0]["remarks"][0]
    assert by_mode(result)["fp16"]["sqnr_db"] > 50


def test_variants_come_from_the_slimmed_graph(capsys):
    text = (
        "(float[N, 64] x) => (float[N, 32] y) { a = Tanh(x)  b = Tanh(x)  c = Add(a, b)  y = MatMul(c, w) }"
    )
    write_graph("in/model.onnx", text, w=uniform(64, 32))
    run_variants(capsys, *FLAT, "--modes", "q4")
    assert [node.op_type for node in onnx.load("out/model_q4.onnx").graph.node].count("Tanh") == 1


def write_flattening(shape, elements):
    """It runs only if a sample has that many elements."""
    name = "input_features" if "frames" in shape else "x"
    text = f"(float[{shape}] {name}) => (float[N, 8] y) {{ f = Flatten({name})  y = MatMul(f, w) }}"
    write_graph("in/model.onnx", text, w=uniform(elements, 8) / 64)


@pytest.mark.parametrize(
    ("shape", "settings", "expected"),
    [
        ("N, C, H, W", {}, [3, 28, 28]),
        ("N, H, W, 3", {"encoder": {"image_size": 20}}, [20, 20, 3]),
        ("N, bands, frames", {}, [80, 3000]),
    ],
)
def test_the_sizes_of_dynamic_axes_are_found(capsys, shape, settings, expected):
    write_flattening(shape, np.prod(expected))
    write_json("in/config.json", **settings)
    (trial,) = run_variants(capsys, *QUICK, "fp16")["sources"][0]["trials"]
    assert [sizes[1:] for sizes in trial["shapes"].values()] == [expected]


def test_a_model_that_no_guess_runs_needs_data(capsys):
    write_flattening("N, K", 64)
    assert "Give --data" in run_variants(capsys, *QUICK, "q4", status=1)["sources"][0]["reason"]
    assert not Path("out").exists()
    write_batches("batches")
    run_variants(capsys, *QUICK, "q4", "--data", "batches")


def test_labels_are_compared_if_there_is_nothing_else(capsys, spoil):
    text = "(float[N, T, 64] x) => (int64[N, T, 1] y) { h = MatMul(x, w)  y = ArgMax<axis = 2>(h) }"
    write_graph("in/model.onnx", text, w=uniform(64, 32))
    spoil(editing(shuffle_largest), "uint8")
    variants = by_mode(run_variants(capsys, *QUICK, "int8", "uint8", status=1))
    assert variants["int8"]["agreement"] > 0.9
    assert "equals float's in only" in variants["uint8"]["reason"]


def test_a_random_output_is_run_but_not_compared(capsys):
    text = """(float[N, 64] x) => (float[N, 32] y, float[N, 32] noise) {
        y = MatMul(x, w)  noise = RandomNormalLike(y) }"""
    write_graph("in/model.onnx", text, w=uniform(64, 32))
    result = run_variants(capsys, *FLAT, "--modes", "int8")
    assert by_mode(result)["int8"]["worst_output"] == "'y'"
    assert "'noise'" in result["sources"][0]["remarks"][0]


def test_a_source_that_only_the_runtime_accepts_still_gets_variants(capsys):
    text = (
        "(float[N, 64] x) => (float[N, 32] y) { n = SimplifiedLayerNormalization(x, gain)  y = MatMul(n, w) }"
    )
    write_graph("in/model.onnx", text, gain=uniform(64), w=uniform(64, 32))
    result = run_variants(capsys, *QUICK, "q4")
    assert "Only the runtime checks" in result["sources"][0]["remarks"][0]


def test_external_data_behind_a_link_is_slimmed_and_checked(capsys):
    write_mlp("in/model.onnx", external="model.onnx_data")
    Path("blobs").mkdir()
    for index, file in enumerate(sorted(Path("in").iterdir())):
        file.symlink_to(".." / file.rename(f"blobs/{index}"))
    (source,) = run_variants(capsys, *FLAT, "--modes", "q4")["sources"]
    assert (source["slimmed"], source["remarks"]) == (True, [])


def test_a_decoder_gets_text_and_then_its_own_cache():
    write_merged_decoder("in/model.onnx")
    write_word_tokenizer("in")
    outline = outline_of(Path("in/model.onnx"))
    Path("inputs").mkdir()
    first, second = Reference(
        outline, Hints.of("in", {}), [], [Runtime.of(sys.executable)], Path("inputs")
    ).feeds
    assert first["input_ids"][:, 0].tolist() == [CLS] * 4
    assert first["attention_mask"].sum(1).tolist() == [16, 16, 16, 12]
    assert second["attention_mask"].sum(1).tolist() == [17, 17, 17, 13]
    assert torch.equal(
        second["past_key_values.0.key"], wrapq.OnnxModel("in/model.onnx")(**first)["present.0.key"]
    )


def test_the_level_of_a_vocabularys_logits_hides_no_fault(capsys, spoil):
    text = "(float[N, T, 64] x) => (float[N, T, 1000] logits) { h = MatMul(x, w)  logits = Add(h, b) }"
    write_graph("in/model.onnx", text, w=uniform(64, 1000), b=np.float32([-100]))
    spoil(editing(shuffle_largest), "q4")
    variants = by_mode(run_variants(capsys, *QUICK, "q4", "bnb4", status=1))
    assert (variants["q4"]["passed"], variants["bnb4"]["passed"]) == (False, True)


def write_outlier(size):
    """One channel sets the scale of the activations, and no weight reads it."""
    text = """(float[N, T, 64] x, bool flag) => (float[N, T, 32] y) { h = Add(x, outlier)
        y = If(flag) <then_branch = a () => (float[N, T, 32] p) { p = MatMul(h, w) },
                      else_branch = b () => (float[N, T, 32] q) { m = MatMul(h, w)  q = Neg(m) }> }"""
    is_first = np.arange(64) == 0
    write_graph(
        "in/model.onnx", text, outlier=np.float32(size) * is_first, w=uniform(64, 32) * ~is_first[:, None]
    )


def halve_scales(graph):
    branches = [attribute.g for node in graph.node for attribute in node.attribute]
    for tensor in (tensor for part in (graph, *branches) for tensor in part.initializer):
        if to_array(tensor).dtype.kind == "f" and list(tensor.dims) == [32]:
            tensor.CopyFrom(from_array(to_array(tensor) / 2, tensor.name))


def test_8_bit_weights_are_judged_alone_if_outliers_drown_the_activations(capsys, spoil):
    write_outlier(700)
    spoil(editing(halve_scales), "q8")
    variants = by_mode(run_variants(capsys, *QUICK, "q8", "int8", "uint8", status=1))
    assert "its weights alone reach only 6.0 dB" in variants["q8"]["reason"]
    for mode in ("int8", "uint8"):
        assert variants[mode]["passed"]
        assert variants[mode]["sqnr_db"] < 10 < 35 < variants[mode]["weights_sqnr_db"]
    run_variants(capsys, *QUICK, "int8", "--least_sqnr", "10", status=1)


def test_sound_weights_do_not_excuse_an_output_that_is_lost(capsys):
    write_outlier(1e5)
    assert "SQNR" in by_mode(run_variants(capsys, *QUICK, "int8", status=1))["int8"]["reason"]
