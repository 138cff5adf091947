"""Runs the docs' examples, where small models stand under the names of real ones."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from small_models import (
    write_batches,
    write_bert,
    write_image_processor,
    write_images,
    write_mlp,
    write_pretrained,
    write_sentences,
)
from torch import nn

import wrapq
from wrapq.cli import main
from wrapq.data.processors import load_image_processor

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# These install, build or time the project itself, or start processes as the tests of ranks do.
NOT_RUN = re.compile(
    r"(make|cmake|ctest|pip|nvcc|torchrun|build/|python -m venv|OMP_NUM_THREADS=|.*--check_with)"
)


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


@pytest.fixture(scope="module")
def files(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("docs")
    shutil.copytree(checkpoint, folder / "HuggingFaceTB/SmolLM2-135M")
    for name in ("sample.txt", "other.txt"):
        words = np.random.default_rng(len(name)).integers(4, 120, 600)
        (folder / name).write_text(" ".join(f"w{word}" for word in words))
    # As ONNX files, which spares each example an export.
    write_bert(folder / "bert", "BertModel")
    minilm = folder / "sentence-transformers/all-MiniLM-L6-v2"
    wrapq.export_pretrained(folder / "bert", minilm / "onnx/model.onnx")
    shutil.copytree(
        folder / "bert", minilm, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    write_sentences(folder / "sentences.txt")
    write_pretrained(
        folder / "resnet", "ResNetForImageClassification", embedding_size=8, hidden_sizes=[8], depths=[1]
    )
    for name in ("resnet", "small", "microsoft/resnet-50", "facebook/detr-resnet-50"):
        write_image_processor(folder / name)
    wrapq.export_pretrained(folder / "resnet", folder / "resnet.onnx")
    for name in ("microsoft/resnet-50", "facebook/detr-resnet-50"):
        shutil.copy(folder / "resnet.onnx", folder / name / "model.onnx")
    for name in ("photos", "other-photos"):
        write_images(folder / name, 6 + len(name))
    for seed, name in enumerate(("batches", "other-batches")):
        write_batches(folder / name, seed=seed)
    for name in ("model.onnx", "float.onnx", "export/model.onnx"):
        write_mlp(folder / name)
    for name in ("vendor.onnx", "mine.onnx"):
        data = wrapq.read_batches(folder / "batches", folder / "float.onnx")
        wrapq.export_onnx(wrapq.quantize(folder / "float.onnx", wrapq.Recipe(steps=[]), data), folder / name)
    return folder


class Projection(nn.Module):
    pass


class Detector(nn.Module):
    """Has every kind of layer and part that the examples name."""

    def __init__(self):
        super().__init__()
        self.model = nn.ModuleDict({"text_backbone": nn.Embedding(32, 64), "backbone": nn.Linear(64, 64)})
        self.head = nn.Conv2d(1, 2, 1)

    def forward(self, input_ids):
        return self.head(self.model.backbone(self.model.text_backbone(input_ids)).unsqueeze(1))


def names_for(page):
    """What the page's examples take for granted."""
    torch.manual_seed(0)
    tokens = [{"input_ids": torch.randint(32, (2, 16))} for _ in range(8)]
    names = {"wrapq": wrapq, "torch": torch, "nn": nn, "numpy": np, "Projection": Projection}
    names |= {
        "model": Detector(),
        "batches": tokens,
        "calibration": tokens[:6],
        "data": tokens[6:],
        "batch": tokens[0],
    }
    names |= {"ids": np.ones((1, 4), np.int64), "mask": np.ones((1, 4), np.int64)}
    if page.stem in ("export", "verdict", "finding-faults"):
        names["model"] = wrapq.QuantTextModel.from_pretrained("HuggingFaceTB/SmolLM2-135M")
        names["q"] = wrapq.quantize(names["model"], "w8a8", tokens)
    if page.stem == "onnx-files":
        feeds = list(wrapq.read_batches("batches", "model.onnx"))
        names |= {"batches": feeds, "other_batches": feeds, "x": feeds[0]["x"]}
    return names


def run_command(line, monkeypatch):
    program, *words = shlex.split(line, comments=True)
    if program.endswith("wrapq"):
        assert main(words) == 0, line
        return
    assert words[0].startswith("examples/"), f"'{line}' is neither run nor known to be a build's"
    monkeypatch.setattr(sys, "argv", words)
    runpy.run_path(str(ROOT / words[0]), run_name="__main__")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python", "sh", "json")], ids=lambda page: page.name
)
def test_the_examples_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    names = names_for(page)
    for language, text in blocks(page, "python", "sh", "json"):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "json" and '"version"' in text:
            wrapq.prepare("HuggingFaceTB/SmolLM2-135M", wrapq.Recipe.from_json(text))
        elif language == "json":
            Path("settings.json").write_text(text)
            assert load_image_processor("settings.json").crop_pct == json.loads(text)["crop_pct"]
        else:
            for line in text.replace("\\\n", "").splitlines():
                if line and not line.startswith("#") and not NOT_RUN.match(line):
                    run_command(line, monkeypatch)


def test_every_cpp_example_is_in_the_cpp_tests():
    wanted = {f"{page.stem}-{index + 1}.inc" for page in PAGES for index in range(len(blocks(page, "cpp")))}
    assert wanted == set(re.findall(r'"([\w-]+\.inc)"', (ROOT / "tests/docs/examples_test.cpp").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}, (
                file,
                anchor,
            )


def test_the_speed_page_is_that_of_the_results():
    report = runpy.run_path(str(ROOT / "benchmarks/report.py"))
    assert report["PAGE"].read_text(encoding="utf-8") == report["page_of"](report["read"]())
