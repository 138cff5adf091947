"""Runs ONNX models on the user's own onnxruntime package."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from wrapq import _C

CPU_PROVIDER = "CPUExecutionProvider"
_KERNEL_EVENT = "_kernel_time"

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
        return _OpenSession(self._session(model, files, options), files)

    def profile(
        self, model: bytes, files: Mapping[str, Tensor], feeds: Mapping[str, Tensor]
    ) -> list[tuple[str, str, float]]:
        """Each kernel's name, op type and milliseconds, in a run after the first."""
        with tempfile.TemporaryDirectory() as folder:
            options = session_options()
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
            session = self._session(model, files, options)
            for _ in range(2):
                _OpenSession(session, files)(feeds, [])
            events = kernel_events(session)
        return [
            (name, event["args"]["op_name"], event["dur"] / 1e3) for name, event in events[len(events) // 2 :]
        ]

    def _session(self, model: bytes, files: Mapping[str, Tensor], options: Any) -> Any:
        import onnxruntime

        if files:
            buffers = [data.numpy() for data in files.values()]
            sizes = [buffer.size for buffer in buffers]
            options.add_external_initializers_from_files_in_memory(list(files), buffers, sizes)
            options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
            options.add_session_config_entry("session.prepack.enable_parallel", "1")
        with _errors_of_runtime("load"):
            return onnxruntime.InferenceSession(model, options, self.providers, enable_fallback=0)


def kernel_events(session: Any) -> list[tuple[str, Any]]:
    """Ends a session's profile, and gives what it says of each kernel that ran, with the node's name."""
    events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    return [
        (event["name"].removesuffix(_KERNEL_EVENT), event)
        for event in events
        if event["name"].endswith(_KERNEL_EVENT)
    ]


class _OpenSession:
    def __init__(self, session: Any, files: Mapping[str, Tensor]) -> None:
        self._session = session
        self._files = files  # The session reads them in place.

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
