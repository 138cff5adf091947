"""Runs ONNX models on the user's own onnxruntime package."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from wrapq import _C

CPU_PROVIDER = "CPUExecutionProvider"

Session = Callable[[Mapping[str, Tensor], Sequence[str]], list[Tensor]]


class Runtime(Protocol):
    def open(self, model: bytes, files: Mapping[str, Tensor], optimize: bool) -> Session:
        """Opens an encoded model whose external data is `files`. The result gives the named outputs."""


def session_options() -> Any:
    """ONNX Runtime's defaults, but quiet, and with threads that leave the cores to others between runs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class OnnxRuntime:
    """ONNX Runtime with these execution providers, by default the CPU's."""

    def __init__(self, providers: Sequence[str] | None = None) -> None:
        import onnxruntime

        self.providers = list(providers or [CPU_PROVIDER])
        installed = onnxruntime.get_available_providers()
        if missing := [name for name in self.providers if name not in installed]:
            raise _C.Error(f"this onnxruntime has no provider '{missing[0]}', only {', '.join(installed)}.")

    def open(self, model: bytes, files: Mapping[str, Tensor], optimize: bool) -> Session:
        import onnxruntime

        options = session_options()
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if files:
            buffers = [data.numpy() for data in files.values()]
            sizes = [buffer.size for buffer in buffers]
            options.add_external_initializers_from_files_in_memory(list(files), buffers, sizes)
        with _errors_of_runtime("load"):
            session = onnxruntime.InferenceSession(model, options, self.providers, enable_fallback=0)
        return _OpenSession(session, files)


class _OpenSession:
    def __init__(self, session: Any, files: Mapping[str, Tensor]) -> None:
        self._session = session
        self._files = files  # The session may read them in place.

    def __call__(self, feeds: Mapping[str, Tensor], outputs: Sequence[str]) -> list[Tensor]:
        with _errors_of_runtime("run"):
            arrays = self._session.run(outputs, {name: values.numpy() for name, values in feeds.items()})
        return [torch.from_numpy(array) for array in arrays]


@contextlib.contextmanager
def _errors_of_runtime(verb: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its exceptions have no narrower base in common.
        reason = " ".join(str(error).split())
        raise _C.Error(f"ONNX Runtime cannot {verb} the model: {reason}") from None
