"""What the GPU tests share."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
Sqnr = Callable[[Tensor, Tensor], float]


def assert_same_bits(on_gpu: Tensor, on_cpu: Tensor) -> None:
    """Any NaN stands for any other, since processors differ in the one that they make."""
    assert on_gpu.is_cuda
    assert (on_gpu.shape, on_gpu.dtype) == (on_cpu.shape, on_cpu.dtype)
    actual, expected = on_gpu.cpu(), on_cpu
    if expected.is_floating_point():
        actual, expected = (
            side.float().masked_fill(side.float().isnan(), torch.nan).view(torch.int32)
            for side in (actual, expected)
        )
    torch.testing.assert_close(actual.long(), expected.long(), rtol=0, atol=0)


@contextlib.contextmanager
def never_waiting() -> Iterator[None]:
    """Makes it an error for torch to wait for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def ops_of(work: Callable[[], object]) -> list[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return [event.name for event in profile.events()]
