"""Quantize a language model, write it as ONNX, and say what that cost."""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import wrapq
from wrapq.cli.arguments import add_recipe_arguments, check_output, check_output_folder, count, recipe_from
from wrapq.cli.journal import journal_for, undone_by_refusal
from wrapq.cli.progress import progress_bars
from wrapq.cli.ranks import own_rank
from wrapq.data import DEFAULT_SAMPLES, has_columns, read_data
from wrapq.data.arrays import batch_files
from wrapq.pipeline import BATCHES_FOR_VERDICT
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
    add("--data", type=Path, metavar="DATA", help="what to measure the result on (default: held-out samples)")
    add("--column", metavar="NAME|N", help="the field or column of DATA that holds the text")
    add(
        "--samples",
        type=count,
        metavar="N",
        help=f"samples to calibrate on (default: {DEFAULT_SAMPLES}; all .npz)",
    )
    add("--length", type=count, metavar="N", help="write fixed shapes, for one sequence of N tokens")
    add("--save", type=Path, metavar="FOLDER", help="also write a checkpoint for wrapq.load")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    started = time.monotonic()
    recipe = recipe_from(arguments)
    check_output(arguments.output, _input_files(arguments))
    if arguments.save is not None:
        check_output_folder(arguments.save, arguments.output)
    batches, data = _read_batches(arguments)
    model = wrapq.prepare(arguments.model, recipe)
    wrapq.check_exportable(model, arguments.length)
    _check_data(model, data or [], arguments.data)
    is_writer = own_rank() == 0
    with (
        journal_for(arguments.output, is_writer) as journal,
        progress_bars({"calibrating": len(batches or ()), "measuring": len(data or ())}) as progress,
    ):
        with undone_by_refusal(journal, is_writer):
            calibration, resumed = _calibrate(model, batches, arguments, journal, progress)
        if not is_writer:
            return {}
        wrapq.convert(model, progress=progress)
        if data is None and calibration is None and batches is not None:
            data = batches[-BATCHES_FOR_VERDICT:]
        can_measure = data is not None or calibration is not None or hasattr(model, "lm_head")
        verdict = wrapq.verdict(model, data, progress=progress) if can_measure else None
        written = wrapq.export_onnx(model, arguments.output, length=arguments.length, progress=progress)
        if arguments.save is not None:
            wrapq.save(model, arguments.save)
    notes = wrapq.step_notes(model)
    return {
        "model": arguments.model,
        "recipe": json.loads(recipe.to_json()),
        "calibration": calibration,
        "resumed": resumed,
        "quantizers": len(wrapq.quantizers(model)),
        "steps": {"notes": [_note_fields(note) for note in notes], "text": notes.summary()},
        "verdict": None if verdict is None else json.loads(verdict.to_json()) | {"text": str(verdict)},
        "files": [str(file) for file in written.files],
        "bytes": written.bytes,
        "saved": None if arguments.save is None else str(arguments.save),
        "seconds": round(time.monotonic() - started, 2),
    }


def summary(result: dict[str, Any]) -> str:
    recipe, calibration, verdict = result["recipe"], result["calibration"], result["verdict"]
    lines = [f"Quantized {result['model']} to {recipe['preset']} for {recipe['target']}."]
    if calibration is None:
        lines.append("The recipe needs no calibration.")
    else:
        source = calibration["source"] or "the model's own text"
        lines.append(f"Calibrated on {calibration['samples']} samples of {source}.")
    if result["resumed"]:
        lines.append(f"Resumed an earlier run, which had finished {result['resumed']} groups of layers.")
    lines.append(
        f"Wrote {' and '.join(result['files'])} ({result['bytes'] / 1e6:.1f} MB) in {result['seconds']:.1f} s."
    )
    if result["saved"] is not None:
        lines.append(f"Saved a checkpoint in {result['saved']}.")
    if result["steps"]["notes"]:
        lines += ["", result["steps"]["text"]]
    lines += ["", verdict["text"] if verdict else "No verdict: a model without a head needs --data for one."]
    return "\n".join(lines)


def _input_files(arguments: argparse.Namespace) -> list[Path]:
    model = Path(arguments.model)
    files = [model, Path(arguments.recipe)]
    if model.is_dir():
        files += [file for file in model.iterdir() if file.suffix.lower() != ".onnx"]
    return files + [file for path in _data_paths(arguments) for file in batch_files(path)]


def _data_paths(arguments: argparse.Namespace) -> list[Path]:
    return [path for path in (arguments.calibration, arguments.data) if path is not None]


def _read_batches(arguments: argparse.Namespace) -> tuple[Batches | None, Batches | None]:
    """Those of --calibration and of --data. If only one of the two has columns, --column is for that one."""
    paths = _data_paths(arguments)
    if arguments.column is not None and not paths:
        raise wrapq.Error("--column names a column of the --calibration or --data file, and none was given.")
    with_column = [path for path in paths if has_columns(path)] or paths

    def read(path: Path | None, samples: int | None) -> Batches | None:
        column = arguments.column if path in with_column else None
        return None if path is None else read_data(path, arguments.model, samples, column)

    return read(arguments.calibration, arguments.samples), read(arguments.data, None)


def _check_data(model: nn.Module, data: Batches, path: Path | None) -> None:
    """Refuses now what the verdict would refuse after all the work."""
    view = wrapq.as_model(model)
    try:
        samples = sum(len(view.split(wrapq.Batch([], batch))) for batch in data)
    except wrapq.Error as error:
        raise wrapq.Error(f"--data '{path}': {error}") from None
    if data and not samples:
        raise wrapq.Error(f"--data '{path}' holds only padding or empty batches.")


def _calibrate(
    model: nn.Module,
    batches: Batches | None,
    arguments: argparse.Namespace,
    journal: Path,
    progress: Progress,
) -> tuple[dict[str, Any] | None, int]:
    """Says what the model saw, or None if it needed no data, and how many groups an earlier run had done."""
    if not wrapq.needs_data(model):
        return None, 0
    reached: dict[str, int] = {}

    def watch(stage: str, done: int, total: int) -> None:
        reached[stage] = done
        progress(stage, done, total)

    sampling = wrapq.SamplingOptions(samples=arguments.samples or DEFAULT_SAMPLES)
    wrapq.calibrate(model, batches, sampling=sampling, progress=watch, resume=journal)
    source, samples = (
        (None, sampling.samples) if batches is None else (str(arguments.calibration), len(batches))
    )
    return {"source": source, "samples": samples}, reached.get("resuming", 0)


def _note_fields(note: wrapq.StepNote) -> dict[str, Any]:
    errors = {"error_before": note.error_before, "error_after": note.error_after}
    fields = {"step": note.step, "place": note.place, "applied": note.applied, "detail": note.detail}
    return fields | {name: error if math.isfinite(error) else None for name, error in errors.items()}
