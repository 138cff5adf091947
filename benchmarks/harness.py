"""Runs each tool in a process and an environment of its own."""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import report

import wrapq

HERE = Path(__file__).absolute().parent
BUILD = HERE.parent / "build"
# The first is the peer itself. ModelOpt does not import under a newer torch.
PEERS = {
    "llm-compressor": ["llmcompressor"],
    "ModelOpt": ["nvidia-modelopt", "accelerate", "torch==2.14.1", "transformers==5.21.0"],
    "TICO": ["tico", "torch", "transformers"],
    "ONNX Runtime": ["onnxruntime", "onnx"],
    "NNCF": ["nncf", "onnx", "onnxruntime"],
}

# As tools/worker.py writes it: `seconds`, and perhaps `peak_mib` and `accuracy`.
Measurement = dict[str, Any]


@dataclass
class Row:
    job: str
    input: str
    ours: Measurement
    peer: str
    theirs: Measurement
    # The least ratio of speeds that is aimed at.
    goal: float | None = None
    # Its label in the README's chart, if it is there.
    headline: str | None = None


def fastest(measurements: dict[str, Measurement]) -> tuple[str, Measurement]:
    return min(measurements.items(), key=lambda item: median(item[1]["seconds"]))


def has_vnni() -> bool:
    return "vnni" in Path("/proc/cpuinfo").read_text()


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.folder = BUILD / "bench"
        self.folder.mkdir(parents=True, exist_ok=True)
        self._versions: dict[str, str] = {}

    def run(self, tool: str, job: str, **arguments: object) -> dict[str, Measurement]:
        """What the function `job` of the tool's script measures, by name."""
        module = f"tools.with_{tool.lower().replace('-', '_').replace(' ', '')}"
        result = self.folder / "result.json"
        command = [self._python_of(tool), "-m", module, job, json.dumps(arguments, default=str), result]
        started = time.perf_counter()
        done = subprocess.run(command, cwd=HERE, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{tool} failed at {job}:\n{done.stderr[-3000:]}")
        return json.loads(result.read_text()) | {"process": {"seconds": [time.perf_counter() - started]}}

    def in_turns(self, job: str, tools: dict[str, dict[str, object]]) -> dict[str, dict[str, Measurement]]:
        """For long jobs: each round gives each tool a new process."""
        merged: dict[str, dict[str, Measurement]] = {tool: {} for tool in tools}
        for _ in range(self.options.rounds):
            for tool, arguments in tools.items():
                for name, found in self.run(tool, job, **arguments).items():
                    earlier = merged[tool].get(name, {"seconds": []})
                    merged[tool][name] = found | {"seconds": earlier["seconds"] + found["seconds"]}
        return merged

    def versions(self) -> dict[str, str]:
        """Of the tools that have run since the last call."""
        used, self._versions = self._versions, {}
        return {"wrapq": wrapq.__version__, "torch": metadata.version("torch"), **used}

    @staticmethod
    def shown(row: Row) -> dict[str, Any]:
        print(report.line_of(asdict(row)), flush=True)
        return asdict(row)

    def _python_of(self, tool: str) -> Path:
        if tool not in PEERS:
            return Path(sys.executable)
        home = BUILD / "peers" / tool.lower().replace(" ", "")
        python, uv = home / "bin" / "python", Path(sys.executable).with_name("uv")
        if tool not in self._versions:
            subprocess.run(
                [uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, home], check=True
            )
            subprocess.run([uv, "pip", "install", "--quiet", "--python", python, *PEERS[tool]], check=True)
            (installed,) = metadata.distributions(
                name=PEERS[tool][0], path=list(map(str, home.glob("lib/*/site-packages")))
            )
            self._versions[tool] = installed.version
        return python
