"""Holds a file to its float model: it is valid, it loads, it has the same interface, and its outputs are near."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wrapq import _C
from wrapq.data.inputs import Feed
from wrapq.publishing.isolation import Runtime, isolated
from wrapq.publishing.outline import Outline
from wrapq.publishing.trials import Hints, Situation, choices_of_trials, continued

FLOAT32 = "fp32"
# An output of zeros has 0 dB, and one from wrong weights less. A sound language model can come close to that:
# at 4 bits, and also at 8, where one token's outliers set the scale for all.
LEAST_SQNR_DB = {FLOAT32: 60, "fp16": 30} | dict.fromkeys(("q8", "int8", "uint8", "q4", "q4f16", "bnb4"), 2)
# For a model whose only outputs are labels.
_LEAST_AGREEMENT = 0.5
# Anything larger stands for minus infinity in a mask, and would drown the other values.
_LARGEST_VALUE = 1e30
# Fewer logits may be scores of their own, and not the input of a softmax.
_LEAST_VOCABULARY = 1000
_DATA_ADVICE = "Give --data, such as .npz files that hold every input."


@dataclass(frozen=True)
class Closeness:
    """Of the output that is furthest from float's. A model without a steady float output has no SQNR."""

    sqnr_db: float | None = None
    output: str | None = None
    # The share of labels that are float's.
    agreement: float | None = None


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

    def check(self, file: Path, least_sqnr_db: float, everywhere: bool = True) -> Closeness:
        """Raises unless the file passes in every runtime, or the first. The checker counts if float passes it."""
        if self.flaw is None and (flaw := _flaw_in(file)) is not None:
            raise _C.Error(flaw)
        runtimes = self._runtimes if everywhere else self._runtimes[:1]
        results = [self._check_in(runtime, file, least_sqnr_db) for runtime in runtimes]
        return min(results, key=lambda result: (result.sqnr_db or 0, result.agreement or 0))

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

    def _check_in(self, runtime: Runtime, file: Path, least_sqnr_db: float) -> Closeness:
        answer, actual = self._run(file, runtime, [self._files])
        for side, wanted in self._interface.items():
            if changed := sorted(wanted.items() ^ answer["interface"][side].items()):
                raise _C.Error(f"its {side} are not the float model's: '{changed[0][0]}' differs.")
        if "refusal" in answer:
            raise _C.Error(f"{runtime} cannot run it: {answer['refusal']}")
        closeness = self._closeness(actual, runtime)
        if closeness.sqnr_db is not None and closeness.sqnr_db < least_sqnr_db:
            shortfall = f"has an SQNR of {closeness.sqnr_db:.1f} dB, below {least_sqnr_db:g}"
            raise Mismatch(f"in {runtime}, {closeness.output} {shortfall}.", closeness)
        # What is meant to be exact has no excuse.
        least_agreement = 1 if least_sqnr_db >= LEAST_SQNR_DB[FLOAT32] else _LEAST_AGREEMENT
        if closeness.agreement is not None and closeness.agreement < least_agreement:
            shortfall = f"equals float's in only {closeness.agreement:.0%} of its places"
            raise Mismatch(f"in {runtime}, {closeness.output} {shortfall}.", closeness)
        return closeness

    def _closeness(self, actual: list[Feed], runtime: Runtime) -> Closeness:
        """Each output is judged alone in each situation, so that a sound one cannot hide a broken one."""
        pairs: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for feed, expected, found in zip(self.feeds, self._expected, actual, strict=True):
            situation = str(Situation.of(feed))
            for name, wanted in expected.items():
                place = f"'{name}' with {situation}" if situation else f"'{name}'"
                is_steady = name not in self._outline.unsteady_outputs
                pair = _comparable(wanted, found[name], is_steady, name == "logits", f"in {runtime}, {place}")
                if pair[0].numel():
                    pairs.setdefault(place, []).append(pair)
        ratios, shares = [], []
        for place, parts in pairs.items():
            wanted, given = map(torch.cat, zip(*parts, strict=True))
            if not wanted.is_floating_point():
                shares.append((float((wanted == given).double().mean()), place))
            else:
                is_same = torch.equal(wanted, given)
                ratios.append((math.inf if is_same else _C.compare(wanted, given, None).sqnr_db, place))
        if ratios:
            return Closeness(*min(ratios))
        return Closeness(None, min(shares)[1], min(shares)[0]) if shares else Closeness()


def _flaw_in(file: Path) -> str | None:
    try:
        isolated("check", "the ONNX checker refuses it", model=file)
    except _C.Error as error:
        return str(error)
    return None


def _load(file: Path, names: list[str]) -> Feed:
    with np.load(file) as arrays:
        return dict(zip(names, map(torch.from_numpy, arrays.values()), strict=True))


def _comparable(
    wanted: Tensor, found: Tensor, is_steady: bool, is_logits: bool, place: str
) -> tuple[Tensor, Tensor]:
    """The values of both that can be compared, flat."""
    if found.dim() != wanted.dim() or (is_steady and found.shape != wanted.shape):
        raise _C.Error(f"{place} has the shape {list(found.shape)}, and float's has {list(wanted.shape)}.")
    if not is_steady:
        if wanted.isfinite().all() and not found.isfinite().all():
            raise _C.Error(f"{place} holds NaN or infinity.")
        return torch.empty(0), torch.empty(0)
    real = wanted.double().abs() < _LARGEST_VALUE
    if not found[real].isfinite().all() or (found.isnan() & ~wanted.isnan()).any():
        raise _C.Error(f"{place} holds NaN or infinity.")
    if is_logits and wanted.dim() == 3 and wanted.shape[-1] >= _LEAST_VOCABULARY:
        wanted, found = _centred(wanted, real), _centred(found, real)
    return wanted[real], found[real]


def _centred(scores: Tensor, real: Tensor) -> Tensor:
    """The level of a token's scores means nothing, and can be most of the signal, or most of the error."""
    kept = scores.float().where(real, 0)
    return kept - kept.sum(-1, keepdim=True) / real.sum(-1, keepdim=True)
