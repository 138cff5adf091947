"""These tests skip without a GPU, or under WRAPQ_REQUIRE_GPU=1 fail."""

import os
from collections.abc import Iterator

import pytest
import torch

import wrapq


def obstacle() -> str | None:
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    try:
        wrapq.min_max(torch.ones(1, device="cuda"))
    except wrapq.Error as error:
        return str(error)
    return None


@pytest.fixture(scope="session", autouse=True)
def gpu() -> None:
    if reason := obstacle():
        (pytest.fail if os.environ.get("WRAPQ_REQUIRE_GPU") == "1" else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def float32_convolutions() -> Iterator[None]:
    """cuDNN's default, TF32, is too coarse to be compared with a CPU."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
