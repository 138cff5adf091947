"""A quantizer and its observer share one reading of a tensor's extremes."""

from collections.abc import Callable

import pytest
import torch
from torch import Tensor

import wrapq


@pytest.mark.parametrize("observer", ["minmax", "moving_average", "percentile"])
def test_the_extremes_are_found_once(observer: str) -> None:
    quantizer = wrapq.Quantizer("x", wrapq.Spec(observer=observer))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        quantizer.observe(torch.arange(-5.0, 9))
    assert [event.name for event in profile.events()].count("wrapq::min_max") == 1


@pytest.mark.parametrize("clamp", [Tensor.clamp, Tensor.clamp_])
@pytest.mark.parametrize("inference", [False, True])
def test_a_subclass_may_change_the_tensor(clamp: Callable[..., Tensor], inference: bool) -> None:
    class Clipping(wrapq.MinMaxObserver):
        def observe(self, x: Tensor) -> None:
            super().observe(clamp(x, -1, 2))

    quantizer = wrapq.Quantizer("x", wrapq.Spec(observer=Clipping))
    with torch.inference_mode(inference):
        quantizer.observe(torch.arange(-5.0, 9))
    assert tuple(quantizer.range()) == (-1, 2)
