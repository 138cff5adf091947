"""`wrapq quantize`."""

import argparse
import dataclasses
import itertools
import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import wrapq
from wrapq.cli.arguments import (
    add_model_arguments,
    add_recipe_arguments,
    byte_count,
    count,
    recipe_from,
    share,
)
from wrapq.cli.job import Job, is_checkpoint, open_job
from wrapq.cli.journal import journal_for, undone_by_refusal
from wrapq.cli.nodes import counts_by_op, explained_nodes, finite_or_none, kernel_counts, stored_nodes
from wrapq.cli.performance import size_of, timing_batch
from wrapq.cli.progress import progress_bars
from wrapq.cli.ranks import own_rank
from wrapq.cli.report import write_report
from wrapq.cli.stopwatch import Stopwatch
from wrapq.cli.summary import summary as summary
from wrapq.data import DEFAULT_WINDOWS
from wrapq.data.inputs import Feed
from wrapq.foreign import refusing
from wrapq.pipeline import BATCHES_FOR_VERDICT, has_optional_steps
from wrapq.shells.text_model import Progress
from wrapq.speed import Kernel, Speed, kernels_used, measure_speed, open_session
from wrapq.staging import staged

_LAST_STAGE = "post process"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX file, or a Hugging Face name or folder")
    add(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="OUT.onnx",
        help="the file to write, or a checkpoint's folder",
    )
    add_recipe_arguments(parser)
    add(
        "--calibration",
        type=Path,
        metavar="DATA",
        help="a text, JSON Lines, CSV or TSV file, or a folder of images, audio or .npz files",
    )
    add("--data", type=Path, metavar="DATA", help="what to measure the result on (default: held-out samples)")
    add("--samples", type=count, metavar="N", help="how many samples to calibrate on")
    add(
        "--length",
        type=count,
        metavar="N",
        help="write fixed shapes, for one sequence of N tokens; for an ONNX file, only cut the text to N",
    )
    add_model_arguments(parser)
    add(
        "--max-loss",
        type=share,
        metavar="X",
        help="raise the precision of parts until --data loses at most X",
    )
    add("--max-size", type=byte_count, metavar="Y", help="raise it while the weights fit in Y, such as 90MB")
    add("--metric", type=wrapq.Metric, metavar="NAME", help="what those two judge by")
    add("--no-verdict", action="store_true", help="measure neither the error nor the speed")
    add("--report", type=Path, metavar="FILE.csv", help="also write stage times and each node's types")
    add("--save", type=Path, metavar="FOLDER", help="also write a checkpoint for wrapq.load")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    watch = Stopwatch()
    recipe = recipe_from(arguments)
    is_writer = own_rank() == 0
    with (
        open_job(arguments, recipe, watch) as job,
        journal_for(arguments.output, is_writer) as journal,
        progress_bars(_totals(job)) as progress,
    ):
        with undone_by_refusal(journal, is_writer):
            calibration, resumed = _calibrate(job, arguments, journal, progress, watch)
        if not is_writer:
            return {}
        wrapq.convert(job.model, progress=progress)
        watch.lap("static quantization", "round the weights")
        finished = _finish(job, arguments, recipe.target, calibration is not None, progress, watch)
    notes = wrapq.step_notes(job.model)
    return {
        "model": arguments.model,
        "recipe": json.loads(job.recipe.to_json()),
        "search": job.search,
        "calibration": calibration,
        "resumed": resumed,
        "quantizers": len(wrapq.quantizers(job.model)),
        "steps": {"notes": [_note_fields(note) for note in notes], "text": notes.summary()},
        **finished,
        "saved": None if arguments.save is None else str(arguments.save),
        "report": None if arguments.report is None else str(arguments.report),
        "stages": watch.stages(),
        "seconds": watch.seconds(),
    }


def _totals(job: Job) -> dict[str, int]:
    stages = {"calibrating": job.calibration, "measuring": job.data}
    return {stage: batches.samples for stage, batches in stages.items() if batches is not None}


def _calibrate(
    job: Job, arguments: argparse.Namespace, journal: Path, progress: Progress, watch: Stopwatch
) -> tuple[dict[str, Any] | None, int]:
    """Says what the model saw, or None if it needed no data, and how many groups an earlier run had done."""
    if not wrapq.needs_data(job.model) and not (job.calibration and has_optional_steps(job.model)):
        return None, 0
    reached: dict[str, int] = {}

    def follow(stage: str, done: int, total: int) -> None:
        reached[stage] = done
        watch.lap("calibration", stage)
        progress(stage, done, total)

    sampling = wrapq.SamplingOptions(samples=arguments.samples or DEFAULT_WINDOWS)
    wrapq.calibrate(job.model, job.calibration, sampling=sampling, progress=follow, resume=journal)
    watch.lap("calibration", next(reversed(reached), "calibrating"))
    source, samples = (
        (None, sampling.samples)
        if job.calibration is None
        else (str(arguments.calibration), job.calibration.samples)
    )
    return {"source": source, "samples": samples}, reached.get("resuming", 0)


def _verdict(job: Job, is_calibrated: bool, progress: Progress) -> wrapq.Verdict | str:
    """Or why there is none."""
    model = job.model
    if isinstance(model, wrapq.OnnxModel) and not any(
        out.dtype and out.dtype.is_floating_point for out in model.outputs
    ):
        return "the model has no float output"
    data: Iterable[Feed] | None = job.data
    if data is None and not is_calibrated and job.calibration is not None:
        data = itertools.islice(job.calibration, BATCHES_FOR_VERDICT)
    if data is None and not is_calibrated and not hasattr(model, "lm_head"):
        return "it needs --data"
    return wrapq.verdict(model, data, progress=progress)


def _write(
    job: Job, arguments: argparse.Namespace, is_runnable: bool, progress: Progress, watch: Stopwatch
) -> tuple[list[Path], Speed | None, list[Kernel]]:
    """The files take their names once the runtime has done with them all that it is asked to."""
    speed, kernels = None, []
    if is_checkpoint(job.recipe):
        files = wrapq.export_checkpoint(job.model, arguments.output)
        watch.lap(_LAST_STAGE, "write the file")
        return files, None, []
    with staged(arguments.output) as draft:
        length = None if job.float_files else arguments.length
        written = wrapq.export_onnx(job.model, draft, length=length, progress=progress)
        if written.clamped:
            warnings.warn(f"{written.clamped} constants were clamped to fit float16.", stacklevel=1)
        watch.lap(_LAST_STAGE, "write the file")
        if is_runnable:
            with refusing("ONNX Runtime cannot load the quantized model, so it was not written"):
                open_session(draft, arguments.providers)
            watch.lap(_LAST_STAGE, "load it in the runtime")
        if is_runnable and (batches := job.data or job.calibration) is not None:
            if not arguments.no_verdict:
                speed = measure_speed(job.float_files[0], draft, timing_batch(batches), arguments.providers)
                watch.lap(_LAST_STAGE, "measure the speed")
            if arguments.json:
                kernels = kernels_used(draft, timing_batch(batches), arguments.providers)
                watch.lap(_LAST_STAGE, "list the kernels")
    return [arguments.output.with_name(Path(file).name) for file in written.files], speed, kernels


def _finish(
    job: Job,
    arguments: argparse.Namespace,
    target: str,
    is_calibrated: bool,
    progress: Progress,
    watch: Stopwatch,
) -> dict[str, Any]:
    """Measures the converted model, and writes every file."""
    verdict, not_measured = None, {}
    if not arguments.no_verdict:
        if isinstance(outcome := _verdict(job, is_calibrated, progress), str):
            not_measured["verdict"] = outcome
        else:
            verdict = outcome
        watch.lap(_LAST_STAGE, "verdict")
    is_onnx = bool(job.float_files)
    # ONNX Runtime's CPU says nothing of a file for another runtime.
    is_runnable = is_onnx and (target != "tensorrt" or bool(arguments.providers))
    files, speed, kernels = _write(job, arguments, is_runnable, progress, watch)
    if arguments.save is not None:
        wrapq.save(job.model, arguments.save)
        watch.lap(_LAST_STAGE, "save the checkpoint")
    stored = stored_nodes(arguments.output) if is_onnx or arguments.report else []
    watch.lap(_LAST_STAGE, "read the file back")
    if arguments.report is not None:
        write_report(arguments.report, arguments.model, watch, stored)
    if is_onnx and speed is None and not arguments.no_verdict:
        not_measured["speed"] = "it needs --data" if is_runnable else f"name a --provider that runs {target}"
    return {
        "verdict": None if verdict is None else json.loads(verdict.to_json()) | {"text": str(verdict)},
        "files": [str(file) for file in files],
        "bytes": size_of(files),
        "float_bytes": size_of(job.float_files) if is_onnx else None,
        "speed": None if speed is None else dataclasses.asdict(speed),
        "not_measured": not_measured,
        "op_types": counts_by_op(stored) if is_onnx else None,
        "nodes": explained_nodes(stored, job.model, verdict, kernels)
        if isinstance(job.model, wrapq.OnnxModel)
        else None,
        "kernels": kernel_counts(kernels) or None,
    }


def _note_fields(note: wrapq.StepNote) -> dict[str, Any]:
    errors = {"error_before": note.error_before, "error_after": note.error_after}
    fields = {"step": note.step, "place": note.place, "applied": note.applied, "detail": note.detail}
    return fields | {name: finite_or_none(error) for name, error in errors.items()}
