"""`wrapq variants`: its flags, what it reads and writes, the layouts, and what it refuses."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from markdown_it import MarkdownIt
from small_models import (
    folder_contents,
    uniform,
    write_batches,
    write_bert,
    write_graph,
    write_json,
    write_mlp,
    write_sentences,
)
from variant_runs import FLAT, QUICK, by_mode, refusal_of, run_variants, write_merged_decoder

import wrapq
from wrapq.cli import _parse, main
from wrapq.publishing.usage import snippet, task_of

SUFFIXES = ["fp16", "quantized", "int8", "uint8", "q4", "q4f16", "bnb4"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mlp("in/model.onnx")


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def nodes_of(path, op_type):
    return [node for node in onnx.load(path).graph.node if node.op_type == op_type]


def attributes(path, op_type):
    return {attribute.name: attribute.i for attribute in nodes_of(path, op_type)[0].attribute}


def test_every_mode_is_written_under_the_scripts_name(capsys, sqnr):
    before = Path("in/model.onnx").read_bytes()
    result = run_variants(capsys, *FLAT)
    assert names_in("out") == sorted(f"model_{suffix}.onnx" for suffix in SUFFIXES)
    assert Path("in/model.onnx").read_bytes() == before
    assert result["sources"][0]["slimmed"]
    feed = {"x": np.random.default_rng(1).standard_normal((64, 64), np.float32)}
    expected = onnxruntime.InferenceSession("in/model.onnx").run(None, feed)[0]
    for variant in by_mode(result).values():
        (file,) = variant["files"]
        assert (variant["status"], variant["bytes"]) == ("added", Path(file).stat().st_size)
        actual = onnxruntime.InferenceSession(file).run(None, feed)[0]
        assert variant["sqnr_db"] == pytest.approx(sqnr(expected, actual), abs=3)


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("", "per_channel", True),
        ("--no_per_channel", "per_channel", False),
        ("--no-per-channel", "per_channel", False),
        ("--per_channel False", "per_channel", False),
        ("--reduce-range", "reduce_range", True),
        ("--reduce_range=YES", "reduce_range", True),
        ("--is_symmetric 0", "is_symmetric", False),
        ("--no_is_symmetric", "is_symmetric", False),
        ("--op-block-list Conv Gather", "op_block_list", ["Conv", "Gather"]),
        ("--skip_onnxslim true", "skip_onnxslim", True),
    ],
)
def test_flags_have_the_scripts_spellings(words, name, value):
    arguments = _parse(["variants", "--input-folder", "a", "--output-folder", "b", *words.split()])
    assert getattr(arguments, name) == value


def test_flags_reach_the_files(capsys):
    four_bits = ["--block_size", "16", "--no_is_symmetric", "--accuracy_level", "4", "--quant_type", "0"]
    run_variants(capsys, *QUICK, "q4", "bnb4", "int8", *four_bits, "--no_per_channel", "--reduce_range")
    assert (
        attributes("out/model_q4.onnx", "MatMulNBits").items()
        >= {"block_size": 16, "accuracy_level": 4}.items()
    )
    assert nodes_of("out/model_q4.onnx", "MatMulNBits")[0].input[3]
    assert (
        attributes("out/model_bnb4.onnx", "MatMulBnb4").items() >= {"block_size": 16, "quant_type": 0}.items()
    )
    arrays = list(map(onnx.numpy_helper.to_array, onnx.load("out/model_int8.onnx").graph.initializer))
    assert max(np.abs(array.astype(int)).max() for array in arrays if array.dtype == np.int8) <= 64
    assert sum(array.size > 1 for array in arrays if array.dtype == np.float32) == 1  # The bias.

    result = run_variants(capsys, *QUICK, "int8", "--op_block_list", "MatMul", "Matmul")
    assert len(nodes_of("out/model_int8.onnx", "MatMul")) == 2
    assert result["warnings"] == ["--op_block_list names Matmul, which no source has."]


def test_a_second_run_in_the_same_folder_replaces_and_quantizes_nothing_twice(capsys):
    command = [
        "--input_folder",
        "in",
        "--output_folder",
        "in",
        "--skip_onnxslim",
        "--modes",
        "q8",
        "fp16",
        "q8",
    ]
    run_variants(capsys, *command)
    shutil.copy("in/model_quantized.onnx", "in/small.onnx")
    shutil.copy("in/model_fp16.onnx", "in/half.onnx")
    before = names_in("in")
    Path("in/model_fp16.onnx_data").write_text("of an earlier, larger model")
    result = run_variants(capsys, *command)
    assert names_in("in") == before
    assert {source["name"]: source["skipped"] for source in result["sources"]} == {
        "half.onnx": "it is already in 16 bits",
        "model.onnx": None,
        "model_fp16.onnx": "it is a variant of model.onnx",
        "model_quantized.onnx": "it is a variant of model.onnx",
        "small.onnx": "it is already quantized",
    }
    assert [(one["mode"], one["status"]) for one in by_mode(result, 1).values()] == [
        ("fp16", "replaced"),
        ("q8", "replaced"),
    ]


@pytest.mark.parametrize("mode", ["uint8", "q4", "bnb4"])
def test_a_folder_of_only_quantized_files_is_refused(capsys, mode):
    run_variants(capsys, *QUICK, mode)
    assert "already quantized" in refusal_of(capsys, "--input_folder", "out", "--output_folder", "again")


def test_an_unreadable_source_does_not_stop_the_others(capsys):
    Path("in/a.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    result = run_variants(capsys, *QUICK, "q4", status=1)
    assert "LFS" in result["sources"][0]["reason"]
    assert names_in("out") == ["model_q4.onnx"]
    Path("in/model.onnx").unlink()
    assert "LFS" in refusal_of(capsys, *FLAT)


def test_calibration_goes_to_the_sources_that_it_suits(capsys):
    write_batches("batches")
    write_merged_decoder("in/other.onnx")
    run_variants(capsys, *QUICK, "q4")
    plain = {name: Path("out", name).read_bytes() for name in names_in("out")}
    suited, other = run_variants(capsys, *QUICK, "q4", "--calibration", "batches", "--samples", "6")[
        "sources"
    ]
    assert suited["calibration"]["samples"] == 6
    assert not any(trial["made_up"] for trial in suited["trials"])
    assert other["calibration"] is None
    assert "without --calibration" in other["remarks"][0]
    assert [name for name in plain if Path("out", name).read_bytes() != plain[name]] == ["model_q4.onnx"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--output_folder out", "either MODEL or --input_folder"),
        ("in --input_folder in -o out", "either MODEL or --input_folder"),
        ("--input_folder ./absent -o out", "no folder './absent'"),
        ("--input_folder empty -o out", "no .onnx file"),
        ("--input_folder in/model.onnx -o out", "names an ONNX file"),
        ("--input_folder in -o in/model.onnx", "not a folder"),
        ("--input_folder in -o linked", "would overwrite an input"),
        ("--input_folder in -o out --markdown in/model.onnx", "would overwrite an input"),
        ("--input_folder in -o out --markdown out/model_q4.onnx", "overwrite each other"),
        ("--input_folder in -o out --modes q5", "invalid choice: 'q5'"),
        ("--input_folder in -o out --block_size 48", "invalid choice"),
        ("--input_folder in -o out --per_channel maybe", "neither true nor false"),
        ("--input_folder in -o out --least_sqnr nan", "not a number"),
        ("--input_folder in -o out --samples 3", "--calibration"),
        ("--input_folder in -o out --calibration absent", "no file or folder 'absent'"),
        ("--input_folder in -o out --calibration text.txt", "takes no token ids"),
        ("--input_folder in -o out --check_with ./absent", "'./absent' has no ONNX Runtime"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(capsys, words, cause):
    Path("empty").mkdir()
    Path("linked").mkdir()
    Path("linked/model_q4.onnx").symlink_to("../in/model.onnx")
    write_sentences("text.txt")
    before = folder_contents()
    assert cause in refusal_of(capsys, *words.split())
    assert folder_contents() == before


def test_an_output_cannot_be_a_sources_external_data(capsys):
    write_mlp("in/other.onnx", external="model_q4.onnx_data")
    assert "would overwrite an input" in refusal_of(capsys, "--input_folder", "in", "-o", "in")


def test_an_encoder_becomes_a_repository(capsys):
    write_bert("bert")
    write_sentences("text.txt")
    result = run_variants(
        capsys, "--input_folder", "bert", "-o", "out", "--modes", "q8", "--data", "text.txt"
    )
    assert names_in("out") == [
        "README.md",
        "config.json",
        "onnx/model.onnx",
        "onnx/model_quantized.onnx",
        "tokenizer.json",
    ]
    assert Path("out/config.json").read_bytes() == Path("bert/config.json").read_bytes()
    assert 'pipeline("text-classification", "YOUR_ACCOUNT/out", { dtype: "q8" })' in result["usage"]
    assert result["usage"] in Path("out/README.md").read_text()


def test_a_known_decoder_is_checked_with_and_without_a_past(capsys, checkpoint):
    result = run_variants(capsys, str(checkpoint), "-o", "out", "--modes", "q4f16")
    assert list(by_mode(result)) == ["fp32", "q4f16"]
    first, second = (trial["shapes"] for trial in result["sources"][0]["trials"])
    assert first["past_key_values.0.key"][2] == 0 < second["past_key_values.0.key"][2]
    assert "text-generation" in result["usage"]
    assert Path("out/generation_config.json").exists()


def test_a_repository_in_place_only_gains_variants(capsys):
    write_mlp("repository/onnx/model.onnx")
    write_json("repository/config.json", **{"transformers.js_config": {"kv_cache_dtype": "float16"}})
    Path("repository/README.md").write_text("mine")
    before = folder_contents()
    result = run_variants(capsys, "--input_folder", "repository", "-o", "repository", "--modes", "q4")
    after = folder_contents()
    assert after.pop(Path("repository/onnx/model_q4.onnx"))
    assert after == before
    assert "Set its 'transformers.js_config' to {}" in result["warnings"][0]


def test_a_repository_names_its_external_data(capsys, monkeypatch):
    write = wrapq.Variants.write
    monkeypatch.setattr(wrapq.Variants, "write", lambda *given: write(*given, max_file_bytes=4000))
    write_mlp("export/model.onnx", external="weights.bin")
    write_json("export/config.json", model_type="any")
    run_variants(capsys, "export", "-o", "out", "--modes", "int8")
    shutil.rmtree("export")
    assert names_in("out/onnx") == ["model.onnx", "model_int8.onnx", "model_int8.onnx_data"]
    assert json.loads(Path("out/config.json").read_text()) == {
        "model_type": "any",
        "transformers.js_config": {"use_external_data_format": {"model_int8.onnx": 1}},
    }
    for name in ("model.onnx", "model_int8.onnx"):
        onnxruntime.InferenceSession(f"out/onnx/{name}").run(None, {"x": uniform(2, 64)})


def test_an_older_tokenizer_is_written_as_tokenizer_json(capsys):
    from tokenizers import Tokenizer

    write_json("in/config.json", model_type="bert")
    write_json("in/tokenizer_config.json", tokenizer_class="BertTokenizer")
    Path("in/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\n")
    run_variants(capsys, "in", "-o", "out", "--skip_onnxslim", "--modes", "q4")
    assert Tokenizer.from_file("out/tokenizer.json").encode("word").ids == [2, 5, 3]


def test_an_encoder_decoder_gets_the_optimum_command(capsys):
    write_json("my model/config.json", architectures=["T5ForConditionalGeneration"], is_encoder_decoder=True)
    Path("my model/model.safetensors").touch()
    command = "optimum-cli export onnx --model 'my model' --task text2text-generation-with-past exported"
    assert command in refusal_of(capsys, "my model", "-o", "out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "settings", "task"),
    [
        ("BertModel", {"vocab_size": 9}, "feature-extraction"),
        ("Dinov2Model", {"num_channels": 3}, "image-feature-extraction"),
        ("WhisperForConditionalGeneration", {"num_mel_bins": 80}, "automatic-speech-recognition"),
        ("Wav2Vec2ForSequenceClassification", {"conv_stride": [2]}, "audio-classification"),
        ("BartForSequenceClassification", {"is_encoder_decoder": True}, "text-classification"),
        ("VisionEncoderDecoderModel", {"is_encoder_decoder": True}, "image-to-text"),
        ("CLIPModel", {"vision_config": {}}, None),
    ],
)
def test_the_snippet_has_the_models_task(name, settings, task):
    settings = settings | {"architectures": [name]}
    assert task_of(settings) == task
    assert (f'pipeline("{task}"' if task else "AutoModel.from_pretrained(") in snippet(
        "a/b", settings, ["q4"]
    )


def test_the_summary_marks_each_file_and_keeps_names_as_text(capsys):
    name = "a|b`c<img src=x>[d](e) @f\x1b"
    Path("in/model.onnx").rename(f"in/{name}.onnx")
    assert main(["variants", *QUICK, "fp16", "q4", "--least_sqnr", "40", "--markdown", "summary.md"]) == 1
    text = capsys.readouterr().out
    assert "\x1b" not in text
    rows = [line.split()[:2] for line in text.splitlines()]
    assert ["✅", "fp16"] in rows
    assert ["❌", "q4"] in rows
    assert "below 40" in text
    assert "❌ 1 of 2 files passed" in text

    html = MarkdownIt("commonmark").enable("table").render(Path("summary.md").read_text())
    assert "<td><code>a|b`c&lt;img src=x&gt;[d](e) @f\\x1b_q4.onnx</code></td>\n<td>failed</td>" in html
    assert "<img" not in html
    assert "<a " not in html


def test_clamped_constants_take_one_line(capsys):
    text = """(float[N, 64] x, int64[N, 32] mask) => (float[N, 32] y) {
        keep = Cast<to = 9>(mask)  h = MatMul(x, w)  masked = Where(keep, h, lowest)  y = Softmax(masked) }"""
    write_graph("in/model.onnx", text, w=uniform(64, 32) / 8, lowest=np.finfo(np.float32).min)
    assert main(["variants", *QUICK, "fp16", "q4f16"]) == 0
    printed = capsys.readouterr()
    (line,) = (line for line in (printed.out + printed.err).splitlines() if "clamped" in line)
    assert "1 in fp16, 1 in q4f16" in line
