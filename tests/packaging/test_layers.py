"""Each folder uses only those above it in docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = re.findall(r"^\| `([\w/]+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
LAYERS = [Path(folder).name for folder in FOLDERS]


def test_every_folder_is_in_the_table():
    assert {
        folder.name
        for top in ("src", "include/wrapq")
        for folder in (ROOT / top).iterdir()
        if folder.is_dir()
    } <= set(LAYERS)


def test_cpp_includes_nothing_from_further_down():
    uses = [
        (layer, used, str(file.relative_to(ROOT)))
        for layer, folder in zip(LAYERS, FOLDERS, strict=True)
        for file in (*(ROOT / folder).rglob("*"), *(ROOT / "include/wrapq" / layer).rglob("*"))
        if file.suffix in (".h", ".cpp", ".cu", ".cuh")
        for used in re.findall(r'#include ["<](?:wrapq/)?(\w+)/', file.read_text().replace("<onnx/", "<"))
        if used in LAYERS
    ]
    assert len(uses) > 100
    assert [use for use in uses if LAYERS.index(use[1]) > LAYERS.index(use[0])] == []


def test_the_kernels_include_no_torch():
    files = [
        file for folder in ("src/kernels", "include/wrapq/kernels") for file in (ROOT / folder).rglob("*.*")
    ]
    assert [file for file in files if re.search(r"#include <(ATen|c10|torch)/", file.read_text())] == []


def test_the_python_api_imports_nothing_of_the_command():
    package = ROOT / "python/wrapq"
    importers = {
        file.relative_to(package).parts[0]
        for file in package.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        and re.search(r"wrapq\.(cli|publishing)", ast.unparse(node))
    }
    assert importers == {"cli", "publishing", "__main__.py"}
