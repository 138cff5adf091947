"""wrapq as it reaches other projects."""

import json
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import onnx
import pytest

import wrapq

ROOT = Path(__file__).parents[2]


def run(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)


def output_of(*words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_docs_cmake_project_builds_against_the_installed_library_and_exports_its_module(tmp_path):
    output_of("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "prefix")
    project = re.search(r"```cmake\n(.*?)```", (ROOT / "docs/installing.md").read_text(), re.DOTALL)[1]
    (tmp_path / "CMakeLists.txt").write_text(project)
    shutil.copy(ROOT / "examples/own_module.cpp", tmp_path)
    output_of("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    output_of("cmake", "--build", tmp_path / "build")
    assert "SQNR" in output_of(tmp_path / "build/app", cwd=tmp_path)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "own_module.onnx").graph.node}


def test_only_the_public_api_is_exported():
    lines = output_of(
        "nm", "--dynamic", "--defined-only", "--demangle", ROOT / "build/libwrapq.so"
    ).splitlines()
    names = {re.sub(r"^\w+ \w ((\w+[ -])+(for|to) )?", "", line) for line in lines}
    assert all(name.startswith("wrapq::") for name in names)
    headers = "".join(file.read_text() for file in (ROOT / "include").rglob("*.h"))
    assert {
        name.split("::")[1].partition("(")[0].partition("[")[0] for name in names if "operator" not in name
    } <= set(re.findall(r"\w+", headers))


def test_a_missing_library_stops_the_build_with_the_command_that_installs_it(tmp_path):
    options = [
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DWRAPQ_CUDA=OFF",
        "-DCMAKE_DISABLE_FIND_PACKAGE_Eigen3=ON",
    ]
    done = run("cmake", "-S", ROOT, "-B", tmp_path, *options)
    assert done.returncode != 0
    assert "apt-get install libeigen3-dev" in " ".join(done.stderr.split())


def test_a_wheel_pins_its_torch(tmp_path):
    script = (
        "import sys, scikit_build_core.build as b; print(b.prepare_metadata_for_build_wheel(sys.argv[1]))"
    )
    name = output_of(sys.executable, "-c", script, tmp_path, cwd=ROOT).splitlines()[-1]
    assert (
        f"torch=={metadata.version('torch').partition('+')[0]}"
        in metadata.Distribution.at(tmp_path / name).requires
    )


@pytest.mark.parametrize("script", ["import wrapq", "import torch, wrapq"])
def test_another_torch_is_refused_at_import_with_the_way_out(script, tmp_path):
    shutil.copytree(
        Path(wrapq.__file__).parent, tmp_path / "wrapq", ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )
    (tmp_path / "wrapq/_build.json").write_text(json.dumps({"wrapq": "0", "torch": "1.2"}))
    # Without the editable install's hooks, so that the copy is found.
    setup = f"import sys; sys.path += {sys.path!r}; "
    done = run(sys.executable, "-S", "-c", setup + script, cwd=tmp_path)
    assert "pip install 'torch==1.2.*'" in done.stderr.splitlines()[-1]


def test_help_imports_no_torch_and_a_name_does():
    script = """
import sys, wrapq.cli
assert wrapq.cli.main(["--help"]) == 0 and wrapq.cli.main(["nothing"]) == 2 and "torch" not in sys.modules
assert wrapq.Recipe().preset == "w8a8" and sys.modules["torch"].ops.wrapq.fake_quantize
"""
    assert "variants" in output_of(sys.executable, "-c", script)
