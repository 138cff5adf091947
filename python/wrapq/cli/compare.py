"""`wrapq compare`."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from torch import Tensor

import wrapq
from wrapq.cli.arguments import add_model_arguments, count
from wrapq.cli.performance import samples_text, size_line, size_of, speed_line, timing_batch
from wrapq.cli.progress import counted, progress_bars
from wrapq.cli.sources import as_onnx_file, check_data_options, find_model, open_onnx, read_data
from wrapq.speed import measure_speed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("float", metavar="FLOAT", help="an ONNX file, or a Hugging Face name or folder")
    add("quantized", type=Path, metavar="QUANTIZED", help="an ONNX file")
    add("--data", required=True, type=Path, metavar="DATA", help="text, images, audio or .npz files")
    add("--samples", type=count, metavar="N", help="how many samples of DATA to take")
    add("--length", type=count, metavar="N", help="cut text into samples of at most N tokens")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    quantized = open_onnx(arguments.quantized, arguments.providers)
    source = find_model(arguments.float, arguments.onnx_file)
    check_data_options(arguments, [arguments.data], source)
    with as_onnx_file(source, None, arguments.preprocessor) as file:
        reference = open_onnx(file, arguments.providers)
        taken = _shared_inputs(reference, quantized, arguments)
        batches = read_data(
            arguments.data, quantized, source.home, arguments, arguments.samples, arguments.length
        )

        def run_reference(**batch: Tensor) -> object:
            return reference(**{name: batch[name] for name in taken})

        with progress_bars({"comparing": batches.samples}) as progress:
            comparison = wrapq.compare(run_reference, quantized, counted(batches, "comparing", progress))
            speed = measure_speed(file, arguments.quantized, timing_batch(batches), arguments.providers)
        return {
            "float": arguments.float,
            "quantized": str(arguments.quantized),
            "data": {"source": str(arguments.data), "samples": batches.samples},
            "comparison": json.loads(comparison.to_json()) | {"text": str(comparison)},
            "bytes": size_of(quantized.files),
            "float_bytes": size_of(reference.files),
            "speed": dataclasses.asdict(speed),
        }


def summary(result: dict[str, Any]) -> str:
    samples = samples_text(result["data"])
    return "\n".join(
        [
            f"Compared {result['quantized']} with {result['float']} on {samples}.",
            size_line(result["bytes"], result["float_bytes"]),
            speed_line(result["speed"]),
            "",
            result["comparison"]["text"],
        ]
    )


def _shared_inputs(
    reference: wrapq.OnnxModel, quantized: wrapq.OnnxModel, arguments: argparse.Namespace
) -> list[str]:
    """The float model's. A quantized decoder takes more, such as its cache."""
    taken, offered = ([given.name for given in model.inputs] for model in (reference, quantized))
    if not set(taken) <= set(offered):
        raise wrapq.Error(
            f"'{arguments.float}' takes {taken}, and '{arguments.quantized}' takes {offered}. "
            "Compare a quantized file with the model that it was made from."
        )
    return taken
