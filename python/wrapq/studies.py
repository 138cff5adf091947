"""study, sensitivity and search."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from wrapq import _C, hub
from wrapq.batches import Batch, Call, Data, batches_in
from wrapq.export import export_onnx
from wrapq.onnx_model import OnnxModel, names_onnx_file
from wrapq.pipeline import quantize
from wrapq.recipes import RecipeLike, as_recipe
from wrapq.runtime import OnnxRuntime
from wrapq.shells.text_model import Progress
from wrapq.views import view_of

# A built-in one's name, or a score of the float outputs, the quantized ones and the sample. Higher is better.
MetricLike = str | _C.Metric | Callable[[list[Tensor], list[Tensor], _C.Batch], float]
Metrics = MetricLike | Sequence[MetricLike] | None
Parts = Mapping[str, str] | None


def study(
    model: nn.Module | hub.Source,
    recipe: RecipeLike,
    calibration: Data | None,
    data: Data,
    parts: Parts = None,
    *,
    single_quantizers: bool = False,
    metric: Metrics = None,
    max_loss: float | None = None,
    least_speedup: float | None = None,
    max_size: float | None = None,
    timed: bool = True,
    runtime: OnnxRuntime | None = None,
    progress: Progress | None = None,
) -> _C.Study:
    """Whether `recipe` is worth shipping, and on which parts: each is a name with a pattern.

    Of several metrics the first decides. The model must gain `least_speedup`, or else shrink to the share
    `max_size`. Timing it takes an export, which `timed=False` spares.
    """
    options = _C.StudyOptions(
        _patterns(parts), single_quantizers, _metrics(metric), max_loss, least_speedup, max_size, progress
    )
    subject = _subject(model, calibration, data, (runtime or OnnxRuntime()) if timed else None, progress)
    return _C.study(subject, as_recipe(recipe), options)


def sensitivity(
    model: nn.Module,
    data: Data,
    parts: Parts = None,
    *,
    single_quantizers: bool = False,
    metric: Metrics = None,
    worst: int = 5,
    progress: Progress | None = None,
) -> list[_C.Trial]:
    """Each part of a converted model quantized alone, from the worst on.

    All are tried on a little of the data, and only the `worst` on all of it; 0 stands for all parts.
    """
    view = view_of(model)
    options = _C.StudyOptions(
        _patterns(parts), single_quantizers, _metrics(metric), None, None, None, progress
    )
    return _C.sensitivity(
        view.model, [view.batch_for(Call.of(batch)) for batch in batches_in(data)], options, worst
    )


def search(
    model: nn.Module | hub.Source,
    recipe: RecipeLike,
    calibration: Data | None,
    data: Data,
    *,
    max_loss: float | None = None,
    max_size: int | None = None,
    parts: Parts = None,
    metric: MetricLike | None = None,
    progress: Progress | None = None,
) -> _C.SearchResult:
    """The cheapest mix of `recipe`, smaller groups, int8 and float that meets the goal, as `.recipe`.

    `max_size` is in bytes of weights. Half of `data` chooses, and the other half checks.
    """
    subject = _subject(model, calibration, data, None, progress)
    chosen = next(iter(_metrics(metric)), None)
    return _C.search(subject, as_recipe(recipe), max_loss, max_size, _patterns(parts), chosen, progress)


def _patterns(parts: Parts) -> list[tuple[str, str]]:
    return list((parts or {}).items())


def _metrics(given: Metrics) -> list[_C.Metric]:
    def made(metric: MetricLike) -> _C.Metric:
        if isinstance(metric, str):
            return _C.Metric(metric)
        return (
            metric
            if isinstance(metric, _C.Metric)
            else _C.Metric(getattr(metric, "__name__", "metric"), metric)
        )

    if given is None:
        return []
    return [made(each) for each in given] if isinstance(given, list | tuple) else [made(given)]  # type: ignore[arg-type]


def _subject(
    model: nn.Module | hub.Source,
    calibration: Data | None,
    data: Data,
    runtime: OnnxRuntime | None,
    progress: Progress | None,
) -> _C.Subject:
    if isinstance(model, str | os.PathLike) and names_onnx_file(model):
        model = OnnxModel(model, runtime)
    # Both are read many times, and a generator can be read once.
    calibrating = None if calibration is None else list(batches_in(calibration))
    measuring = list(batches_in(data))
    if not measuring:
        raise _C.Error("the data to measure on holds no batch.")

    def candidate(recipe: _C.Recipe) -> tuple[_C.Model, list[_C.Batch], Any]:
        quantized = quantize(model, recipe, calibrating, progress=progress)
        view = view_of(quantized)
        batches = [view.batch_for(Call.of(batch)) for batch in measuring]
        return view.model, batches, partial(_write, quantized, measuring[0])

    if runtime is None:
        return _C.Subject(candidate, None, None)
    return _C.Subject(candidate, runtime.open, runtime.profile)


def _write(model: nn.Module, example: Batch, path: Path) -> None:
    recipe = view_of(model).model.recipe
    if recipe is not None and _C.Target(recipe.target).keeps_architecture:
        raise _C.Error(f"only ONNX files are timed, and {recipe.target} takes a checkpoint.")
    export_onnx(model, path, example)
