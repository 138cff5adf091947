"""Quantize a language model and write it as ONNX."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import wrapq
from wrapq.cli.arguments import add_recipe_arguments, check_output, count, recipe_from
from wrapq.cli.progress import progress_bars
from wrapq.data import DEFAULT_SAMPLES, read_data
from wrapq.data.arrays import batch_files
from wrapq.shells.text_model import Progress

Batches = list[dict[str, Tensor]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder")
    add("-o", "--output", required=True, type=Path, metavar="OUT.onnx", help="the file to write")
    add_recipe_arguments(parser)
    add(
        "--calibration",
        type=Path,
        metavar="DATA",
        help="a text, JSON Lines, CSV or TSV file, or a folder of .npz files (default: the model writes its own)",
    )
    add("--column", metavar="NAME|N", help="the field or column of DATA that holds the text")
    add(
        "--samples",
        type=count,
        metavar="N",
        help=f"samples to calibrate on (default: {DEFAULT_SAMPLES}; all .npz)",
    )
    add("--length", type=count, metavar="N", help="write fixed shapes, for one sequence of N tokens")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    started = time.monotonic()
    recipe = recipe_from(arguments)
    check_output(arguments.output, _input_files(arguments))
    batches = _calibration_batches(arguments)
    model = wrapq.prepare(arguments.model, recipe)
    wrapq.check_exportable(model)
    with progress_bars({"calibrating": len(batches or ())}) as progress:
        calibration = _calibrate(model, batches, arguments, progress)
        wrapq.convert(model, progress=progress)
        written = wrapq.export_onnx(model, arguments.output, length=arguments.length, progress=progress)
    return {
        "model": arguments.model,
        "recipe": json.loads(recipe.to_json()),
        "calibration": calibration,
        "quantizers": len(wrapq.quantizers(model)),
        "files": [str(file) for file in written.files],
        "bytes": written.bytes,
        "seconds": round(time.monotonic() - started, 2),
    }


def summary(result: dict[str, Any]) -> str:
    recipe, calibration = result["recipe"], result["calibration"]
    lines = [f"Quantized {result['model']} to {recipe['preset']} for {recipe['target']}."]
    if calibration is None:
        lines.append("The recipe needs no calibration.")
    else:
        source = calibration["source"] or "the model's own text"
        lines.append(f"Calibrated on {calibration['samples']} samples of {source}.")
    lines.append(
        f"Wrote {' and '.join(result['files'])} ({result['bytes'] / 1e6:.1f} MB) in {result['seconds']:.1f} s."
    )
    return "\n".join(lines)


def _input_files(arguments: argparse.Namespace) -> list[Path]:
    model = Path(arguments.model)
    files = [model, Path(arguments.recipe)]
    if model.is_dir():
        files += [file for file in model.iterdir() if file.suffix.lower() != ".onnx"]
    return files + (batch_files(arguments.calibration) if arguments.calibration else [])


def _calibration_batches(arguments: argparse.Namespace) -> Batches | None:
    if arguments.calibration is not None:
        return read_data(arguments.calibration, arguments.model, arguments.samples, arguments.column)
    if arguments.column is not None:
        raise wrapq.Error("--column names a column of the --calibration file, and none was given.")
    return None


def _calibrate(
    model: nn.Module, batches: Batches | None, arguments: argparse.Namespace, progress: Progress
) -> dict[str, Any] | None:
    """Says what the model saw, or None if it needed no data."""
    if not wrapq.needs_data(model):
        return None
    sampling = wrapq.SamplingOptions(samples=arguments.samples or DEFAULT_SAMPLES)
    wrapq.calibrate(model, batches, sampling=sampling, progress=progress)
    if batches is None:
        return {"source": None, "samples": sampling.samples}
    return {"source": str(arguments.calibration), "samples": len(batches)}
