"""Writes every Transformers.js variant of an ONNX file, with wrapq and with the quantizers of that project's script.

Each tool runs in a process of its own, so that its peak memory can be read. Imports are not timed.
"""

import argparse
import multiprocessing
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tools.worker import anonymous_mib, measured

MODES = ["fp16", "q8", "int8", "uint8", "q4", "q4f16", "bnb4"]


def wrapq_writer(source: Path) -> Callable[[Path], None]:
    from wrapq import OnnxModel, Variants

    def write(folder: Path) -> None:
        variants = Variants(OnnxModel(source))
        for mode in MODES:
            variants.write(mode, folder / f"{mode}.onnx")

    return write


def onnxruntime_writer(source: Path) -> Callable[[Path], None]:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.float16 import convert_float_to_float16

    def write_mode(mode: str, output: Path) -> None:
        model: Any = onnx.load(source)
        if mode.endswith("8"):
            has_conv = any(node.op_type == "Conv" for node in model.graph.node)
            kind = QuantType.QUInt8 if mode == "uint8" or (mode == "q8" and has_conv) else QuantType.QInt8
            return quantize_dynamic(model, output, weight_type=kind, extra_options={"MatMulConstBOnly": True})
        if mode != "fp16":
            quantizer = (
                MatMulBnb4Quantizer(model, 1, 64)
                if mode == "bnb4"
                else MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
            )
            quantizer.process()
            model = quantizer.model.model
        return onnx.save(
            convert_float_to_float16(model, keep_io_types=True) if mode.endswith("16") else model, output
        )

    def write(folder: Path) -> None:
        for mode in MODES:
            write_mode(mode, folder / f"{mode}.onnx")

    return write


def timed(writer: Callable[[Path], Callable[[Path], None]], source: Path, folder: Path) -> str:
    """The time, and the peak memory without and with mapped files, which are the libraries' code."""
    write = writer(source)
    imports = round(anonymous_mib())
    with measured() as result:
        write(folder)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return (
        f"{result['seconds'][0]:.1f} s, at most {imports + result['peak_mib']} MiB, of which imports take "
        f"{imports}, and {resident} with mapped files"
    )


def compare_files(arguments: argparse.Namespace, folders: list[Path]) -> None:
    import wrapq
    from wrapq.speed import measure_speed

    def read(path: Path, samples: int | None = None) -> list[Any]:
        home = {"tokenizer": arguments.home, "preprocessor": arguments.home}
        return list(wrapq.read_batches(path, arguments.model, samples=samples, **home))

    def figures(file: Path) -> str:
        cosine = wrapq.compare(reference, file, data).cosine
        speed = measure_speed(arguments.model, file, data[0]).speedup
        return f"{1 - cosine:>14.2e}{file.stat().st_size / 1e6:>8.1f}{speed:>7.2f}x"

    reference, data = wrapq.OnnxModel(arguments.model), read(arguments.evaluation, arguments.samples)
    print(f"{'':<16}" + f"{'1 - cosine':>14}{'MB':>8}{'speed':>8}" * 2 + "   (wrapq, then ONNX Runtime)")
    for mode in MODES:
        print(f"{mode:<16}" + "".join(figures(folder / f"{mode}.onnx") for folder in folders), flush=True)
    if arguments.calibration:
        wrapq.Variants(reference, calibration=read(arguments.calibration)).write("q4", folders[0] / "q4.onnx")
        print(f"{'q4, calibrated':<16}{figures(folders[0] / 'q4.onnx')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--evaluation", type=Path, required=True)
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--samples", type=int, help="of the evaluation data")
    parser.add_argument("--home", help="the name or folder that has the tokenizer or the preprocessor")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        for name, writer, folder in (
            ("wrapq", wrapq_writer, ours),
            ("ONNX Runtime", onnxruntime_writer, theirs),
        ):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(f"{name}: {pool.apply(timed, (writer, arguments.model, Path(folder)))}", flush=True)
        compare_files(arguments, [Path(ours), Path(theirs)])


if __name__ == "__main__":
    main()
