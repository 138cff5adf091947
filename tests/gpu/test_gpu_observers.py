"""Observers and quantizers on CUDA tensors."""

from collections.abc import Iterable
from typing import Any

import pytest
import torch
from gpu_checks import FLOATS, assert_same_bits, never_waiting, ops_of
from hard_models import batches, features, normal
from torch import Tensor

import wrapq

EXACT: list[dict[str, Any]] = [
    *({"observer": name} for name in ("minmax", "percentile", "entropy", "mse")),
    {"granularity": "channel", "axis": 1},
    {"group_size": 16},
]
# These add up floats, which each device does in its own way.
CLOSE: list[dict[str, Any]] = [{"observer": "moving_average"}, {"observer": "mse", "group_size": 16}]


def frozen(spec: wrapq.Spec, data: Iterable[Tensor]) -> wrapq.Quantizer:
    quantizer = wrapq.Quantizer("x", spec)
    for x in data:
        quantizer.observe(x)
    quantizer.freeze()
    return quantizer


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("format", ["uint8", "int4", "fp8_e4m3"])
@pytest.mark.parametrize("options", [*EXACT, {"dynamic": True}, {"dynamic": True, "group_size": 16}], ids=str)
def test_a_quantizer_rounds_as_on_the_cpu(options: dict[str, Any], format: str, dtype: torch.dtype) -> None:
    spec, data = wrapq.Spec(format, **options), [x.to(dtype) for x in batches(features, 3)]
    data[1][0, :20] = -torch.inf
    expected = frozen(spec, data)(data[0])
    on_gpu = frozen(spec, (x.cuda() for x in data))
    assert_same_bits(on_gpu(data[0].cuda()), expected)
    assert torch.equal(on_gpu(data[0]), expected)
    mixed = frozen(spec, (x.cuda() if index % 2 else x for index, x in enumerate(data)))
    assert_same_bits(mixed(data[0].cuda()), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("size", [1, 4099, 5_000_003])
def test_counts_and_extremes_from_one_pass(size: int, dtype: torch.dtype) -> None:
    x, spec = normal(size).to(dtype), wrapq.Spec("uint8", observer="percentile")
    masked = x.masked_fill(x < 0, torch.finfo(dtype).min)
    for values in (x, x.relu(), x * 0, x * 1e-6, x * 4096, masked, x - torch.inf):
        for view in (slice(None), slice(size // 2, None), slice(None, None, 3)):
            on_gpu, on_cpu = wrapq.make_observer(spec), wrapq.make_observer(spec)
            on_gpu.observe(values.cuda()[view])
            on_cpu.observe(values[view])
            for name in ("counts", "low", "high"):
                assert_same_bits(on_gpu.state()[name], on_cpu.state()[name])


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("options", EXACT, ids=str)
def test_a_tensor_is_read_once(options: dict[str, Any], inference: bool) -> None:
    quantizer = wrapq.Quantizer("x", wrapq.Spec(**options))
    with torch.inference_mode(inference):
        x = features().cuda()
        ops = ops_of(lambda: quantizer.observe(x))
    # A histogram's own kernel finds the extremes.
    assert ops.count("wrapq::min_max") == (options.get("observer", "minmax") == "minmax")


@pytest.mark.parametrize("options", CLOSE, ids=str)
def test_summed_ranges_are_close_to_the_cpus(options: dict[str, Any]) -> None:
    spec, data = wrapq.Spec("uint4", **options), batches(features, 3)
    found, expected = frozen(spec, (x.cuda() for x in data)).scale, frozen(spec, data).scale
    assert found is not None and expected is not None
    assert torch.isclose(found, expected, rtol=1e-5).float().mean() > 0.99


@pytest.mark.parametrize("options", EXACT + CLOSE, ids=str)
def test_observing_does_not_wait_and_nan_is_named_later(options: dict[str, Any]) -> None:
    quantizer, x = wrapq.Quantizer("the.place", wrapq.Spec(**options)), features().cuda()
    spoilt = x.masked_fill(x == x.max(), torch.nan)
    with never_waiting():
        for values in (x, spoilt, x):
            quantizer.observe(values)
    with pytest.raises(wrapq.Error, match=r"NaN at 'the\.place'"):
        quantizer.freeze()


@pytest.mark.parametrize("name", ["minmax", "percentile"])
def test_states_merge_across_devices(name: str) -> None:
    spec, (first, second) = wrapq.Spec("uint8", observer=name), batches(features, 2)
    whole, on_gpu, on_cpu = (wrapq.make_observer(spec) for _ in range(3))
    whole.observe(torch.cat([first, second]))
    on_gpu.observe(first.cuda())
    on_cpu.observe(second)
    on_gpu.merge(on_cpu.state())
    for found, expected in zip(on_gpu.range(spec), whole.range(spec), strict=True):
        assert_same_bits(found, expected)
