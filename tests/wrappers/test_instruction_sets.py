"""A converted model gives the same outputs on a CPU whose integer products saturate."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from hard_models import batches, features, linear, mlp
from torch import nn

import wrapq


def largest_products():
    """Neighbouring weights and inputs that are all at the top of their ranges."""
    layer = linear()
    layer.weight.data.fill_(1)
    return layer, [torch.ones(16, 64)] * 4


def outputs(folder):
    """Of saved models, so that both processes hold the same codes."""
    with torch.no_grad():
        return [wrapq.load(folder / name, model)(data[0]) for name, (model, data, _) in jobs().items()]


def jobs():
    return {
        "steps": (nn.Sequential(mlp()[0]), batches(features), wrapq.Recipe("w8a8", steps=["smooth", "gptq"])),
        "bounded": (*largest_products(), wrapq.Recipe("w8a8", steps=[])),
        "unbounded": (*largest_products(), wrapq.Recipe("w8a8", target="tensorrt", steps=[])),
    }


def test_avx2_gives_the_same_outputs(sqnr, tmp_path):
    for name, (model, data, recipe) in jobs().items():
        wrapq.save(wrapq.quantize(model, recipe, data), tmp_path / name)
    search = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "PYTHONPATH": search}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True)
    for expected, actual in zip(outputs(tmp_path), torch.load(tmp_path / "outputs.pt"), strict=True):
        assert sqnr(expected, actual) > 100


if __name__ == "__main__":
    torch.save(outputs(Path(sys.argv[1])), Path(sys.argv[1]) / "outputs.pt")
