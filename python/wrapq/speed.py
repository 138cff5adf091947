"""What ONNX Runtime makes of a finished file: whether it loads, how fast it runs, and on which kernels."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from wrapq import _C
from wrapq.foreign import refusing
from wrapq.runtime import CPU_PROVIDER, kernel_events, session_options
from wrapq.timing import interleaved

_ROUNDS = 21
_MOST_SECONDS = 3


@dataclass(frozen=True)
class Speed:
    """Median times for one batch."""

    float_ms: float
    quantized_ms: float
    speedup: float
    provider: str
    shapes: dict[str, list[int]]


@dataclass(frozen=True)
class Kernel:
    """One node of the graph that the runtime made."""

    node: str
    op_type: str
    provider: str

    def origin(self) -> str:
        """A fusion mostly keeps its main node's name, and a change of layout adds a number to that."""
        return re.sub(r"(_token_\d+)+$", "", self.node)


def provider_named(name: str) -> str:
    """An installed execution provider's full name. `cuda` will do for `CUDAExecutionProvider`."""
    import onnxruntime

    installed: list[str] = onnxruntime.get_available_providers()
    for provider in installed:
        if name.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    raise _C.Error(f"this ONNX Runtime has no provider '{name}', only {', '.join(installed)}.")


def open_session(path: Path, providers: Sequence[str] | None = None, profile: Path | None = None) -> Any:
    """Raises the runtime's own error. With `profile`, the start of a file's name, it records what it runs."""
    import onnxruntime

    options = session_options()
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, os.fspath(profile)
    return onnxruntime.InferenceSession(path, options, list(providers or [CPU_PROVIDER]), enable_fallback=0)


def runner(session: Any, batch: Mapping[str, Tensor]) -> "partial[list[Any]]":
    """A call that runs the batch, and gives the outputs as arrays."""
    return partial(
        session.run, None, {given.name: batch[given.name].numpy() for given in session.get_inputs()}
    )


def measure_speed(
    reference: Path, quantized: Path, batch: Mapping[str, Tensor], providers: Sequence[str] | None = None
) -> Speed:
    """Runs both files on `batch`, in turns."""
    with refusing("ONNX Runtime cannot time the models"):
        sessions = {
            "float": open_session(reference, providers),
            "quantized": open_session(quantized, providers),
        }
        jobs = {name: runner(session, batch) for name, session in sessions.items()}
        seconds = interleaved(jobs, _ROUNDS, _MOST_SECONDS)
    return Speed(
        float_ms=1e3 * seconds["float"],
        quantized_ms=1e3 * seconds["quantized"],
        speedup=seconds["float"] / seconds["quantized"],
        provider=sessions["quantized"].get_providers()[0],
        shapes={name: list(tensor.shape) for name, tensor in batch.items()},
    )


def kernels_used(
    path: Path, batch: Mapping[str, Tensor], providers: Sequence[str] | None = None
) -> list[Kernel]:
    """From the runtime's profile of one run, so a branch that `batch` does not take is left out."""
    with tempfile.TemporaryDirectory() as folder, refusing("ONNX Runtime cannot profile the model"):
        session = open_session(path, providers, Path(folder, "profile"))
        runner(session, batch)()
        events = kernel_events(session)
    kernels = (Kernel(name, event["args"]["op_name"], event["args"]["provider"]) for name, event in events)
    return list(dict.fromkeys(kernels))  # A loop's nodes run many times.
