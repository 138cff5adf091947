"""What `wrapq quantize` works on: the model and the data, checked before any of the work."""

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import nn

import wrapq
from wrapq import _C, hub
from wrapq.cli.outputs import check_output_folder, check_outputs
from wrapq.cli.sources import (
    Form,
    ModelSource,
    as_onnx_file,
    check_data_options,
    find_model,
    open_onnx,
    read_data,
)
from wrapq.cli.stopwatch import Stopwatch
from wrapq.data import Batches
from wrapq.data.files import Kind, data_files
from wrapq.data.processors import PROCESSOR_FILES

_STAGE = "pre process"


@dataclass(frozen=True)
class Job:
    # Prepared.
    model: nn.Module
    calibration: Batches | None
    data: Batches | None
    # The float ONNX file and its external data. A known decoder has none.
    float_files: list[Path]
    recipe: wrapq.Recipe
    # What the search for the recipe found, if there was one.
    search: str | None


@contextlib.contextmanager
def open_job(arguments: argparse.Namespace, recipe: wrapq.Recipe, watch: Stopwatch) -> Iterator[Job]:
    """Whatever can be refused without the weights is refused before they are downloaded."""
    if is_checkpoint(recipe):
        _check_checkpoint_options(arguments)
    else:
        _check_paths(arguments, _given_files(arguments))
    source = find_model(arguments.model, arguments.onnx_file)
    check_data_options(arguments, _data_paths(arguments), source)
    _check_options(arguments, source, recipe)
    if source.form is Form.DECODER:
        yield _job_for(source.place, [], source, arguments, recipe, watch)
        return
    with as_onnx_file(source, arguments.length, arguments.preprocessor) as file:
        if source.form is Form.PRETRAINED:
            watch.lap(_STAGE, "export to ONNX")
        # No name holds the float model, so that it is freed once it is prepared.
        yield _onnx_job(file, source, arguments, recipe, watch)


def _onnx_job(
    file: Path, source: ModelSource, arguments: argparse.Namespace, recipe: wrapq.Recipe, watch: Stopwatch
) -> Job:
    model = open_onnx(file, arguments.providers)
    watch.lap(_STAGE, "read the model")
    files = [Path(own) for own in model.files]
    _check_paths(arguments, [*files, *_processor_files(source.home)])
    job = _job_for(model, files, source, arguments, recipe, watch)
    if job.calibration is None and wrapq.needs_data(job.model):
        raise _no_calibration(recipe)
    return job


def _job_for(
    model: wrapq.OnnxModel | hub.Source,
    float_files: list[Path],
    source: ModelSource,
    arguments: argparse.Namespace,
    recipe: wrapq.Recipe,
    watch: Stopwatch,
) -> Job:
    # For a decoder the length is that of the file to write.
    text_length, file_length = (arguments.length, None) if float_files else (None, arguments.length)
    calibration, data = (
        None if path is None else read_data(path, model, source.home, arguments, samples, text_length)
        for path, samples in ((arguments.calibration, arguments.samples), (arguments.data, None))
    )
    watch.lap(_STAGE, "open the data")
    found = None
    if data is not None and _has_goal(arguments):
        goal = {"max_loss": arguments.max_loss, "max_size": arguments.max_size}
        found = wrapq.search(model, recipe, calibration, data, metric=arguments.metric, **goal)
        if not found.meets_goal:
            raise wrapq.Error(f"{found} Nothing was written.")
        recipe = found.recipe
        watch.lap(_STAGE, "search")
    prepared = wrapq.prepare(model, recipe)
    if not is_checkpoint(recipe):
        wrapq.check_exportable(prepared, file_length)
    watch.lap(_STAGE, "prepare")
    if data is not None:
        _check_data(prepared, data, arguments.data)
        watch.lap(_STAGE, "open the data")
    return Job(prepared, calibration, data, float_files, recipe, None if found is None else str(found))


def is_checkpoint(recipe: wrapq.Recipe) -> bool:
    """Whether the output is a folder for vLLM and transformers."""
    return wrapq.Target(recipe.target).keeps_architecture


def _check_checkpoint_options(arguments: argparse.Namespace) -> None:
    if arguments.report is not None or arguments.length is not None:
        raise wrapq.Error("--report and --length are for ONNX files, and this target writes a checkpoint.")
    for folder in filter(None, (arguments.output, arguments.save)):
        check_output_folder(folder, [])
    _C.check_checkpoint_folder(arguments.output)


def _has_goal(arguments: argparse.Namespace) -> bool:
    return arguments.max_loss is not None or arguments.max_size is not None


def _data_paths(arguments: argparse.Namespace) -> list[Path]:
    return [path for path in (arguments.calibration, arguments.data) if path is not None]


def _given_files(arguments: argparse.Namespace) -> list[Path]:
    model = Path(arguments.model)
    files = [model, Path(arguments.recipe)]
    if model.is_dir():
        # An ONNX file there is an earlier result, unless it turns out to be the model.
        files += [file for file in model.iterdir() if not file.suffix.lower().startswith((".onnx", ".csv"))]
    for source in filter(None, (arguments.tokenizer, arguments.preprocessor)):
        files += [Path(source), *_processor_files(source)]
    return files + [file for path in _data_paths(arguments) for file in data_files(path)[1]]


def _processor_files(source: hub.Source) -> list[Path]:
    return [file for pattern in PROCESSOR_FILES for file in Path(source).glob(pattern)]


def _check_paths(arguments: argparse.Namespace, inputs: list[Path]) -> None:
    output: Path = arguments.output
    # A large model's weights go to the second file.
    outputs = [output, Path(f"{output}_data"), *filter(None, [arguments.report])]
    check_outputs(outputs, inputs)
    if arguments.save is not None:
        check_output_folder(arguments.save, outputs)


def _check_options(arguments: argparse.Namespace, source: ModelSource, recipe: wrapq.Recipe) -> None:
    if _has_goal(arguments) and arguments.data is None:
        raise wrapq.Error("--max-loss and --max-size need --data: samples that calibration has not seen.")
    if arguments.metric is not None and not _has_goal(arguments):
        raise wrapq.Error("--metric goes with --max-loss or --max-size.")
    if arguments.no_verdict and arguments.data is not None and not _has_goal(arguments):
        raise wrapq.Error("--data is what the verdict is measured on, and --no-verdict leaves that out.")
    if source.form is not Form.DECODER and is_checkpoint(recipe):
        raise wrapq.Error(
            f"{recipe.target} is for the decoders that wrapq implements, and '{arguments.model}' is none."
        )
    if source.form is Form.DECODER and arguments.providers:
        raise wrapq.Error(
            f"--provider is for models that run in ONNX Runtime, and '{source.place}' runs in torch."
        )
    if source.form is not Form.DECODER and arguments.kv_cache is not None:
        raise wrapq.Error(
            f"--kv-cache is for the decoders that wrapq implements, and '{arguments.model}' is none."
        )
    if (
        source.form is Form.PRETRAINED
        and recipe.steps
        and not recipe.optional_steps
        and arguments.calibration is None
    ):
        raise _no_calibration(recipe)
    has_text = any(data_files(path)[0] is Kind.TEXT for path in _data_paths(arguments))
    if source.form is Form.ONNX and arguments.length is not None and not has_text:
        raise wrapq.Error(
            "an ONNX file keeps its shapes, so --length only cuts text, and none was given as data."
        )


def _no_calibration(recipe: wrapq.Recipe) -> wrapq.Error:
    return wrapq.Error(
        f"this {recipe.preset} recipe needs data. Give --calibration a text file, or a folder of images, "
        "audio or .npz files."
    )


def _check_data(model: nn.Module, data: Batches, path: Path) -> None:
    """Refuses now what the verdict would refuse after all the work."""
    view = wrapq.as_model(model)
    try:
        samples = sum(len(view.split(wrapq.Batch([], batch))) for batch in data)
    except wrapq.Error as error:
        raise wrapq.Error(f"--data '{path}': {error}") from None
    if not samples:
        raise wrapq.Error(f"--data '{path}' holds only padding or empty batches.")
