"""`wrapq study`."""

import argparse
import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapq
from wrapq import hub
from wrapq.cli.arguments import add_model_arguments, add_recipe_arguments, count, recipe_from, share
from wrapq.cli.outputs import check_outputs
from wrapq.cli.progress import progress_bars
from wrapq.cli.sources import Form, as_onnx_file, check_data_options, find_model, open_onnx, read_data
from wrapq.data.files import data_files
from wrapq.staging import staged

_REPORTS: dict[str, Callable[[wrapq.Study], str]] = {
    ".html": wrapq.Study.to_html,
    ".md": wrapq.Study.to_markdown,
    ".json": wrapq.Study.to_json,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX file, or a Hugging Face name or folder")
    add_recipe_arguments(parser)
    add("--calibration", type=Path, metavar="DATA", help="text, images, audio or .npz files")
    add("--data", type=Path, required=True, metavar="DATA", help="other samples, to measure on")
    add("--samples", type=count, metavar="N", help="how many samples to calibrate on")
    add("--data-samples", type=count, metavar="N", help="how many samples to measure on")
    add("--part", action="append", default=[], type=_part, metavar="NAME=GLOB", help="may be repeated")
    add("--single-quantizers", action="store_true", help="make each quantizer a part")
    add("--metric", action="append", metavar="NAME", help="may be repeated, and the first decides")
    add("--max-loss", type=share, metavar="X", help="of the metric, such as 0.01 or 1%%")
    add("--least-speedup", type=float, metavar="X", help="what makes it worth shipping (default: 1.1)")
    add("--max-size", type=share, metavar="Y", help="in place of that, a share of the float size")
    add("--report", action="append", default=[], type=_report, metavar="FILE", help=".html, .md or .json")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    recipe = recipe_from(arguments)
    metrics = [wrapq.Metric(name) for name in arguments.metric or []]
    paths = [path for path in (arguments.calibration, arguments.data) if path is not None]
    source = find_model(arguments.model, arguments.onnx_file)
    check_data_options(arguments, paths, source)
    inputs = [Path(arguments.recipe), *(file for path in paths for file in data_files(path)[1])]
    with contextlib.ExitStack() as stack:
        model: wrapq.OnnxModel | hub.Source = source.place
        if source.form is not Form.DECODER:
            file = stack.enter_context(as_onnx_file(source, None, arguments.preprocessor))
            model = open_onnx(file, arguments.providers)
            inputs += model.files
        check_outputs(arguments.report, [*inputs, *Path(source.home).glob("*config*.json")])
        calibration = arguments.calibration and read_data(
            arguments.calibration, model, source.home, arguments, arguments.samples
        )
        data = read_data(arguments.data, model, source.home, arguments, arguments.data_samples)
        result = wrapq.study(
            model,
            recipe,
            calibration,
            data,
            dict(arguments.part),
            single_quantizers=arguments.single_quantizers,
            metric=metrics,
            max_loss=arguments.max_loss,
            least_speedup=arguments.least_speedup,
            max_size=arguments.max_size,
            runtime=wrapq.OnnxRuntime(arguments.providers),
            progress=stack.enter_context(progress_bars({})),
        )
    for path in arguments.report:
        with staged(path) as draft:
            draft.write_text(_REPORTS[path.suffix.lower()](result), encoding="utf-8")
    return {**json.loads(result.to_json()), "text": result.to_markdown()}


def summary(result: dict[str, Any]) -> str:
    return str(result["text"])


def _part(text: str) -> tuple[str, str]:
    name, _, pattern = text.partition("=")
    return name, pattern or name


def _report(text: str) -> Path:
    if Path(text).suffix.lower() not in _REPORTS:
        raise argparse.ArgumentTypeError(f"'{text}' ends in none of {', '.join(_REPORTS)}")
    return Path(text)
