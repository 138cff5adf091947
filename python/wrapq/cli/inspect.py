"""`wrapq inspect`."""

import argparse
import json
from pathlib import Path
from typing import Any

import wrapq
from wrapq.cli.arguments import add_model_arguments, count
from wrapq.cli.outputs import check_outputs
from wrapq.cli.progress import progress_bars
from wrapq.cli.sources import as_onnx_file, check_data_options, find_model, open_onnx, read_data
from wrapq.staging import staged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE.onnx")
    add("--recover-recipe", action="store_true", help="find the recipe that gives the file's layout")
    add("-o", "--output", type=Path, metavar="RECIPE.json", help="write that recipe")
    add("--float", metavar="FLOAT", help="the model that the file was made from, to rank the observers")
    add("--data", "--calibration", type=Path, metavar="DATA", help="the data that it was calibrated on")
    add("--samples", type=count, metavar="N", help="how many samples of DATA to take")
    add("--length", type=count, metavar="N", help="cut text into samples of at most N tokens")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if not arguments.recover_recipe:
        if arguments.output or arguments.float or arguments.data:
            raise wrapq.Error("--output, --float and --data go with --recover-recipe.")
        inspection = wrapq.inspect(arguments.file)
        return {**json.loads(inspection.to_json()), "text": str(inspection)}
    if (arguments.float is None) != (arguments.data is None):
        raise wrapq.Error("ranking the observers takes both --float and --data.")
    outputs = [arguments.output] if arguments.output else []
    check_outputs(outputs, open_onnx(arguments.file, None).files)
    recovered = _rank(arguments, outputs) if arguments.float else wrapq.recover_recipe(arguments.file)
    for output in outputs:
        with staged(output) as draft:
            draft.write_text(recovered.recipe.to_json() + "\n", encoding="utf-8")
    return {**json.loads(recovered.to_json()), "text": str(recovered)}


def summary(result: dict[str, Any]) -> str:
    return str(result["text"])


def _rank(arguments: argparse.Namespace, outputs: list[Path]) -> "wrapq._C.RecoveredRecipe":
    source = find_model(arguments.float, arguments.onnx_file)
    check_data_options(arguments, [arguments.data], source)
    with as_onnx_file(source, None, arguments.preprocessor) as file:
        model = open_onnx(file, arguments.providers)
        check_outputs(outputs, [*model.files, arguments.data])
        batches = read_data(
            arguments.data, model, source.home, arguments, arguments.samples, arguments.length
        )
        with progress_bars({"calibrating": batches.samples}) as progress:
            return wrapq.recover_recipe(arguments.file, model, batches, progress=progress)
