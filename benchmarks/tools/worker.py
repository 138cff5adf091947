"""What each tool's script shares. It imports nothing that a peer's environment may lack."""

import contextlib
import json
import math
import re
import sys
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Measurement = dict[str, Any]
Results = dict[str, Measurement]
PERCENTILE = 99.99


def serve(*jobs: Callable[..., Results]) -> None:
    """Runs the job that the command line names."""
    name, arguments, result = sys.argv[1:]
    job = next(job for job in jobs if job.__name__ == name)
    Path(result).write_text(json.dumps(job(**json.loads(arguments))))


def repeated(job: Callable[[], object], rounds: int = 5) -> Measurement:
    """The first call warms up, and a short job is called several times in a round."""
    calls = math.ceil(0.02 / timeit.timeit(job, number=1))
    return {"seconds": [seconds / calls for seconds in timeit.repeat(job, number=calls, repeat=rounds)]}


def anonymous_mib() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@contextlib.contextmanager
def measured() -> Iterator[Measurement]:
    """Times its block once, and finds the most memory that it adds, but for mapped files."""
    result: Measurement = {}
    sizes, done = [anonymous_mib()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(anonymous_mib())

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    yield result
    done.set()
    result.update(seconds=[time.perf_counter() - started], peak_mib=round(max(sizes) - sizes[0]))


def activations() -> np.ndarray:
    """8 batches of 256 x 1,024, with heavy tails."""
    return np.random.default_rng(0).standard_t(5, (8, 256, 1024)).astype(np.float32)


def with_sqnr(measurement: Measurement, expected: np.ndarray, actual: np.ndarray) -> Measurement:
    decibels = 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())
    return measurement | {"accuracy": f"{decibels:.1f} dB"}


def range_search(find_peak: Callable[[], float], x: np.ndarray) -> Measurement:
    """Its accuracy is that of int8 on the range that it finds."""
    scale = find_peak() / 127
    return with_sqnr(repeated(find_peak, 3), x, np.clip(np.round(x / scale), -128, 127) * scale)


def feeds_in(file: str) -> list[dict[str, np.ndarray]]:
    """The batches of an .npz file whose keys are "index/input"."""
    feeds: dict[str, dict[str, np.ndarray]] = {}
    for key, values in np.load(file).items():
        index, name = key.split("/")
        feeds.setdefault(index, {})[name] = values
    return list(feeds.values())
