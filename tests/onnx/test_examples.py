"""Runs the examples as a user does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from graphs import saved
from networks import IMAGES, residual_network
from onnx_files import Exported
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[2]
BUILT = Path(os.environ.get("WRAPQ_BUILD_DIR", ROOT / "build")) / "examples"
EXAMPLES = {"decoder_layer": 7, "text_model": 14}


@pytest.mark.parametrize("language", ["cpp", "python"])
@pytest.mark.parametrize(("example", "linears"), EXAMPLES.items())
def test_example_reports_and_exports(example, linears, language, checkpoint, tmp_path):
    program = (
        [BUILT / example] if language == "cpp" else [sys.executable, ROOT / "examples" / f"{example}.py"]
    )
    run = subprocess.run([*program, checkpoint], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
    assert "Quantization Error Summary" in run.stdout
    file = Exported(tmp_path / f"{example}.onnx")
    assert file.integer_products() == linears
    assert '"npu"' in {entry.key: entry.value for entry in file.model.metadata_props}["wrapq.recipe"]


@pytest.mark.parametrize("example", EXAMPLES)
def test_cpp_example_takes_a_recipe_and_a_path(example, checkpoint, tmp_path):
    subprocess.run([BUILT / example, checkpoint, "w4a16", tmp_path / "small.onnx"], check=True)
    assert "QuantizeLinear" not in Exported(tmp_path / "small.onnx").ops()


@pytest.mark.parametrize("example", EXAMPLES)
def test_cpp_example_links_no_python(example):
    listing = subprocess.run(["ldd", BUILT / example], capture_output=True, text=True, check=True).stdout
    libraries = [line.split()[0] for line in listing.splitlines()]
    assert "libwrapq.so" in libraries
    assert not [name for name in libraries if "python" in name]


@pytest.mark.skipif(not (BUILT / "onnx_file").exists(), reason="it needs ONNX Runtime's C++ package")
def test_cpp_quantizes_a_file_in_its_own_runtime(tmp_path):
    files = [tmp_path / f"{index}.safetensors" for index in range(len(IMAGES))]
    for file, batch in zip(files, IMAGES, strict=True):
        save_file(batch, file)
    source, output = saved(residual_network(), tmp_path), tmp_path / "int8.onnx"
    run = subprocess.run([BUILT / "onnx_file", source, output, *files], capture_output=True, encoding="utf-8")
    assert "The model is intact" in run.stdout, run.stderr
    assert Exported(output).kernels()["QLinearConv"] == 7
