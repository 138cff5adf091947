"""Input that is too large, too deep or leads elsewhere, and work that is cut short."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from small_models import folder_contents, write_bert, write_json, write_mlp

import wrapq
from wrapq import hub
from wrapq.cli import main
from wrapq.data.processors import load_tokenizer

# Runs each command under caps on the memory that it adds and on its CPU time, and prints its status.
CAPPED = """
import json, re, resource, sys, onnxruntime, wrapq.cli.quantize
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (512 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
print([wrapq.cli.main(["quantize", *words, "-o", "x.onnx"]) for words in json.loads(sys.argv[1])])
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, checkpoint):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint, "model")


def change_config(folder, **changes):
    file = Path(folder, "config.json")
    write_json(file, **json.loads(file.read_text()) | changes)


def write_calls(path, depth, calls):
    """Each function calls the next one so many times."""
    header = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    bodies = [" ".join(f"v{i + 1} = own.F{level + 1}(v{i})" for i in range(calls)) for level in range(depth)]
    functions = [f"{header} F{level} (v0) => (v{calls}) {{ {body} }}" for level, body in enumerate(bodies)]
    functions.append(f"{header} F{depth} (a) => (b) {{ b = Relu(a) }}")
    graph = '<ir_version: 8, opset_import: ["": 17, "own": 1]> main (float[1] x) => (float[1] y) { y = own.F0(x) }'
    onnx.save(onnx.parser.parse_model("\n".join([graph, *functions])), path)


def test_what_passes_a_limit_is_refused_within_caps_on_memory_and_time():
    for name in ("deep", "wide", "long", "header"):
        shutil.copytree("model", name)
    Path("deep/config.json").write_text("[" * 1_000_000)
    change_config("wide", num_hidden_layers=10**9)
    os.truncate("long/config.json", 8 << 30)
    Path("header/model.safetensors").write_bytes((1 << 40).to_bytes(8, "little") + b"{}")
    Path("deep.json").write_text("[" * 1_000_000)
    Path("huge.onnx").touch()
    os.truncate("huge.onnx", 8 << 30)
    write_calls("doubling.onnx", 40, 2)
    write_calls("nested.onnx", 100, 1)
    refusals = {
        ("deep",): "is not JSON",
        ("wide",): "num_hidden_layers",
        ("long",): "and the limit is",
        ("header",): "and the limit is",
        ("model", "--recipe", "deep.json"): "nested more than 16 deep",
        ("huge.onnx",): "can pass 2 GB",
        ("doubling.onnx",): "more than 2000000 nodes",
        ("nested.onnx",): "more than 64 deep",
    }
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, json.dumps(list(refusals))], capture_output=True, text=True
    )
    assert done.stdout.strip() == str([2] * len(refusals)), done.stderr
    for line, message in zip(done.stderr.splitlines(), refusals.values(), strict=True):
        assert message in line


@pytest.mark.parametrize(
    "change",
    [
        {"transformers_weights": "adapter_model.bin"},
        {"model_args": {"checkpoint_path": "/other/weights.pth"}},
        {"backbone_config": {"architecture": "local-dir:/other"}},
    ],
)
def test_settings_cannot_send_transformers_to_other_files(change):
    write_bert("bert")
    change_config("bert", **change)
    with pytest.raises(wrapq.Error, match="only the usual files of a model's own folder"):
        wrapq.export_pretrained("bert", "float.onnx")


def test_nor_can_a_tokenizers():
    Path("words").mkdir()
    Path("words/vocab.txt").write_text("a\n")
    write_json("words/tokenizer_config.json", tokenizer_class="BertTokenizer", vocab="/other/secret.txt")
    with pytest.raises(wrapq.Error, match="only the usual files of a model's own folder"):
        load_tokenizer("words")


def test_a_linked_file_from_elsewhere_is_not_copied_into_the_output():
    Path("secret.txt").write_text("secret")
    Path("model/vocab.txt").symlink_to("../secret.txt")
    q = wrapq.quantize("model", wrapq.Recipe("w4a16", target="compressed-tensors", steps=[]))
    with pytest.raises(wrapq.Error, match="outside its folder"):
        wrapq.export_checkpoint(q, "out")
    assert not Path("out").exists()


def test_a_classifier_on_a_known_decoder_keeps_its_head(make_model):
    make_model("qwen2", "AutoModelForSequenceClassification").save_pretrained("classifier")
    assert not hub.is_known_decoder("classifier")
    with pytest.raises(wrapq.Error, match="whose head would be lost"):
        wrapq.prepare("classifier")


def test_a_signal_stops_cpp_in_the_middle_of_one_call(make_model):
    model = wrapq.QuantTextModel(make_model(num_hidden_layers=64))
    cache = wrapq.KvCache()

    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt), torch.no_grad():
            model(torch.ones(1, 4096, dtype=torch.long), cache=cache)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert cache.length(63) == 0


@pytest.mark.parametrize(
    "words",
    [
        ["model", "-o", "out", "--target", "compressed-tensors"],
        ["model", "-o", "out.onnx", "--save", "saved"],
        ["float.onnx", "-o", "out.onnx"],
    ],
)
def test_a_full_disk_leaves_the_earlier_output_whole(words, capsys):
    write_mlp("float.onnx")
    command = ["quantize", *words, "--steps", "none", "--no-verdict", "--recipe"]
    assert main([*command, "w4a16"]) == 0
    earlier, limits = folder_contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    capsys.readouterr()
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        status = main([*command, "w4a16", "--power-of-two"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, folder_contents()) == (2, earlier)
    assert "File too large" in capsys.readouterr().err


@pytest.mark.parametrize("size", ["32.5", "3e35", str(2**63), "true"])
def test_a_recipe_takes_only_whole_numbers_for_its_sizes(size):
    with pytest.raises(wrapq.Error, match="takes a whole number"):
        wrapq.Recipe.from_json(f'{{"version": 1, "weights": {{"format": "int4", "group_size": {size}}}}}')
