"""Quantizes an ONNX file with wrapq and with ONNX Runtime's quantizer, and measures what each gives."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import onnx
import torch
from onnxruntime import quantization
from torch import Tensor

import wrapq
from wrapq.speed import open_session, runner
from wrapq.timing import interleaved

Batches = list[dict[str, Tensor]]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Batches) -> None:
        self.feeds = ({name: tensor.numpy() for name, tensor in batch.items()} for batch in batches)

    def get_next(self) -> dict[str, object] | None:
        return next(self.feeds, None)


def with_wrapq(recipe: wrapq.Recipe, source: Path, batches: Batches, output: Path) -> None:
    wrapq.export_onnx(wrapq.quantize(source, recipe, batches), output)


def with_onnxruntime(source: Path, batches: Batches, output: Path) -> None:
    """Its best settings: unsigned inputs and a scale for each channel. In a transformer, only weighted products."""
    graph = onnx.load(source, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    products = [n.name for n in graph.node if n.op_type in ("MatMul", "Gemm") and n.input[1] in weights]
    is_convolutional = sum(node.op_type == "Conv" for node in graph.node) > len(products)
    only_inputs = {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]}
    options = {} if is_convolutional else {"nodes_to_quantize": products, "extra_options": only_inputs}
    quantization.quantize_static(
        source,
        output,
        Reader(batches),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        **options,
    )


def first_outputs(path: Path, batches: Iterable[dict[str, Tensor]]) -> list[Tensor]:
    session = open_session(path)
    return [torch.from_numpy(runner(session, batch)()[0]).double() for batch in batches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--evaluation", type=Path, required=True)
    parser.add_argument("--samples", type=int, help="of the evaluation data")
    parser.add_argument("--home", help="the name or folder that has the tokenizer or the preprocessor")
    arguments = parser.parse_args()
    read = partial(
        wrapq.read_batches, model=arguments.model, tokenizer=arguments.home, preprocessor=arguments.home
    )
    calibration = list(read(arguments.calibration))
    evaluation = list(read(arguments.evaluation, samples=arguments.samples))
    tools: dict[str, Callable[[Path, Batches, Path], None]] = {
        "wrapq": partial(with_wrapq, wrapq.Recipe()),
        "wrapq, no steps": partial(with_wrapq, wrapq.Recipe(steps=[])),
        "ONNX Runtime": with_onnxruntime,
    }
    expected = first_outputs(arguments.model, evaluation)
    print(f"{'':<18}{'seconds':>9}{'cosine':>10}{'top-1 agrees':>14}{'size':>8}{'speed':>8}")
    with tempfile.TemporaryDirectory() as folder:
        for name, quantize in tools.items():
            output = Path(folder, "quantized.onnx")
            start = time.perf_counter()
            quantize(arguments.model, calibration, output)
            seconds = time.perf_counter() - start
            pairs = list(zip(expected, first_outputs(output, evaluation), strict=True))
            cosine = torch.cat([torch.cosine_similarity(a, b, -1).flatten() for a, b in pairs]).mean()
            agreement = (
                torch.cat([(a.argmax(-1) == b.argmax(-1)).flatten() for a, b in pairs]).double().mean()
            )
            files = {"float": arguments.model, "quantized": output}
            times = interleaved(
                {key: runner(open_session(file), evaluation[0]) for key, file in files.items()}, 21, 5
            )
            size = output.stat().st_size / arguments.model.stat().st_size
            speed = times["float"] / times["quantized"]
            print(f"{name:<18}{seconds:>9.1f}{cosine:>10.5f}{agreement:>14.1%}{size:>8.0%}{speed:>7.2f}x")


if __name__ == "__main__":
    main()
