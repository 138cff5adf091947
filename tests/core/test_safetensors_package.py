"""wrapq and the safetensors package must read each other's files."""

import pytest
import safetensors.torch
import torch

import wrapq

TYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int32",
    "int64",
    "float8_e4m3fn",
    "bfloat16",
    "float32",
    "float64",
]
METADATA = {"note": 'é "quoted"'}


@pytest.fixture
def tensors():
    typed = {name: torch.arange(15).view(3, 5).to(getattr(torch, name)) for name in TYPES}
    return typed | {"scalar": torch.tensor(2.5), "empty": torch.zeros(4, 0)}


def described(tensors):
    return {name: (x.dtype, x.shape, x.float().tolist()) for name, x in tensors.items()}


def test_the_package_reads_ours(tmp_path, tensors):
    wrapq.write_safetensors(tmp_path / "file", wrapq.Safetensors(tensors, METADATA))
    assert described(safetensors.torch.load_file(tmp_path / "file")) == described(tensors)
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata() == METADATA


def test_we_read_the_packages(tmp_path, tensors):
    safetensors.torch.save_file(tensors, tmp_path / "file", METADATA)
    read = wrapq.read_safetensors(tmp_path / "file")
    assert described(read.tensors) == described(tensors)
    assert read.metadata == METADATA
