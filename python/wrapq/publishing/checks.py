"""Holds a file to its float model: it is valid, it loads, it has the same interface, and its outputs are near."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wrapq import _C
from wrapq.data.inputs import Feed
from wrapq.publishing.closeness import Closeness, Limit, closeness_of
from wrapq.publishing.isolation import Runtime, isolated
from wrapq.publishing.outline import Outline
from wrapq.publishing.trials import Hints, Situation, choices_of_trials, continued

_DATA_ADVICE = "Give --data, such as .npz files that hold every input."


class Mismatch(_C.Error):
    """The file runs, and is too far from float."""

    def __init__(self, reason: str, closeness: Closeness) -> None:
        super().__init__(reason)
        self.closeness = closeness


class Reference:
    """The float model's outputs on `real` batches and made-up ones. The inputs are kept in `folder`."""

    def __init__(
        self, outline: Outline, hints: Hints, real: list[Feed], runtimes: Sequence[Runtime], folder: Path
    ) -> None:
        self._outline = outline
        self._runtimes = runtimes
        self._folder = folder
        self._names = [given.name for given in outline.inputs]
        self._run_float(choices_of_trials(outline, hints, real))
        self._use_own_cache(len(real))
        floats = [x for outputs in self._expected for x in outputs.values() if x.is_floating_point()]
        if any(x.numel() for x in floats) and not any(x.isfinite().any() for x in floats):
            raise _C.Error(f"the float model gives no finite value on the inputs tried. {_DATA_ADVICE}")
        self.flaw = _flaw_in(outline.files[0])

    def check(self, file: Path, limit: Limit, everywhere: bool = True) -> Closeness:
        """Raises unless the file passes in every runtime, or the first. The checker counts if float passes it."""
        if self.flaw is None and (flaw := _flaw_in(file)) is not None:
            raise _C.Error(flaw)
        runtimes = self._runtimes if everywhere else self._runtimes[:1]
        results = {runtime: self._measure(file, runtime) for runtime in runtimes}
        runtime, worst = min(results.items(), key=lambda item: (item[1].sqnr_db or 0, item[1].agreement or 0))
        if (shortfall := limit.shortfall(worst)) is None:
            return worst
        if limit.cosine is not None and all((one.cosine or 0) >= limit.cosine for one in results.values()):
            weights = self._measure_weights(file)
            worst = replace(worst, weights_sqnr_db=weights.sqnr_db)
            if limit.shortfall(weights) is None:
                return worst
            shortfall += f", and its weights alone reach only {weights.sqnr_db:.1f} dB"
        raise Mismatch(f"in {runtime}, {shortfall}.", worst)

    def _run_float(self, choices: list[list[Feed]]) -> None:
        """Settles on the first choice that runs."""
        files = [
            [self._save(feed, self._folder / f"{choice}-{index}.npz") for index, feed in enumerate(feeds)]
            for choice, feeds in enumerate(choices)
        ]
        answer, self._expected = self._run(self._outline.files[0], self._runtimes[0], files)
        if "refusal" in answer:
            problem = "the float model runs on none of the inputs tried"
            raise _C.Error(f"{problem}. {_DATA_ADVICE} The first gave: {answer['refusal']}")
        self._interface = answer["interface"]
        self._files = files[answer["choice"]]
        self.feeds = choices[answer["choice"]]

    def _use_own_cache(self, real: int) -> None:
        """Replaces the made-up batch with a past by the step that follows the first batch."""
        step = continued(self.feeds[0], self._expected[0])
        if step is None:
            return
        better = [
            step if index >= max(real, 1) and Situation.of(feed) == Situation.of(step) else feed
            for index, feed in enumerate(self.feeds)
        ]
        if any(feed is step for feed in better):
            self._run_float([better, self.feeds])

    def _save(self, feed: Feed, file: Path) -> Path:
        np.savez(file, *(feed[name].numpy() for name in self._names))
        return file

    def _run(
        self, file: Path, runtime: Runtime, choices: list[list[Path]]
    ) -> tuple[dict[str, Any], list[Feed]]:
        with tempfile.TemporaryDirectory(prefix="wrapq-") as folder:
            job = {"names": self._names, "choices": choices, "threads": torch.get_num_threads()}
            answer = isolated(
                "run", f"{runtime} cannot run it", runtime.python, model=file, folder=folder, **job
            )
            count = len(choices[answer["choice"]]) if "choice" in answer else 0
            return answer, [_load(Path(folder, f"{index}.npz"), answer["outputs"]) for index in range(count)]

    def _measure(self, file: Path, runtime: Runtime) -> Closeness:
        answer, actual = self._run(file, runtime, [self._files])
        for side, wanted in self._interface.items():
            if changed := sorted(wanted.items() ^ answer["interface"][side].items()):
                raise _C.Error(f"its {side} are not the float model's: '{changed[0][0]}' differs.")
        if "refusal" in answer:
            raise _C.Error(f"{runtime} cannot run it: {answer['refusal']}")
        runs = zip(self.feeds, self._expected, actual, strict=True)
        try:
            return closeness_of(runs, self._outline.unsteady_outputs)
        except _C.Error as error:
            raise _C.Error(f"in {runtime}, {error}") from None

    def _measure_weights(self, file: Path) -> Closeness:
        with tempfile.TemporaryDirectory(prefix="wrapq-") as folder:
            twin = Path(folder, file.name)
            isolated("unround", "its weights cannot be checked alone", model=file, output=twin)
            return self._measure(twin, self._runtimes[0])


def _flaw_in(file: Path) -> str | None:
    try:
        isolated("check", "the ONNX checker refuses it", model=file)
    except _C.Error as error:
        return str(error)
    return None


def _load(file: Path, names: list[str]) -> Feed:
    with np.load(file) as arrays:
        return dict(zip(names, map(torch.from_numpy, arrays.values()), strict=True))
