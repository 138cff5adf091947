"""Gives a job to the worker, in a process of its own, so that a crash is an error like any other."""

import json
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wrapq.foreign import refusing

_WORKER = Path(__file__).with_name("worker.py")


@dataclass(frozen=True)
class Runtime:
    """The ONNX Runtime that is installed for a Python interpreter."""

    python: str
    version: str

    @staticmethod
    def of(python: str) -> "Runtime":
        return Runtime(python, isolated("version", f"'{python}' has no ONNX Runtime to check with", python))

    def __str__(self) -> str:
        return f"ONNX Runtime {self.version}"


def isolated(job: str, problem: str, python: str = sys.executable, **arguments: object) -> Any:
    """The result of the worker's function `job`. An error's message starts with `problem`."""
    with tempfile.TemporaryDirectory(prefix="wrapq-") as folder, refusing(problem):
        file = Path(folder, "answer.json")
        process = subprocess.run(
            [python, _WORKER, job, file],
            input=json.dumps(arguments, default=str),
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode < 0:
            raise RuntimeError(f"it crashed ({signal.strsignal(-process.returncode)})")
        if not file.exists():
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(last_line or f"it ended with status {process.returncode} and no answer")
        answer = json.loads(file.read_text(encoding="utf-8"))
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]
