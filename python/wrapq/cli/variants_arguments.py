"""The flags of `wrapq variants`. Those of Transformers.js's quantize.py have every spelling that it accepts."""

import argparse
import contextlib
import math
from pathlib import Path
from typing import Any

import wrapq
from wrapq.cli.arguments import count

_TRUTHS = dict.fromkeys(("yes", "true", "t", "y", "1"), True) | dict.fromkeys(
    ("no", "false", "f", "n", "0"), False
)
# What ONNX Runtime's kernels take.
_BLOCK_SIZES = (16, 32, 64, 128, 256)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(name: str, *others: str, **options: Any) -> None:
        parser.add_argument(*others, *dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **options)

    def add_switch(name: str, default: bool, meaning: str) -> None:
        add(name, type=_truth, nargs="?", const=True, default=default, metavar="BOOL", help=meaning)
        if default:
            add(f"no_{name}", action="store_false", dest=name, help=f"the same as --{name} false")

    modes = list(wrapq.VARIANT_SUFFIXES)
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a Hugging Face name or folder, to lay out as a repository"
    )
    add("input_folder", metavar="DIR", help="a folder of ONNX files, in place of MODEL")
    add("output_folder", "-o", required=True, type=Path, metavar="DIR", help="where to write")
    add(
        "modes",
        nargs="+",
        choices=modes,
        default=modes,
        metavar="MODE",
        help=f"of {', '.join(modes)} (default: all)",
    )
    add_switch("per_channel", True, "8 bits: a scale for each channel (default: true)")
    add_switch("reduce_range", False, "8 bits: weights of 7 bits")
    add("block_size", type=int, choices=_BLOCK_SIZES, help="4 bits (default: 32, and 64 for bnb4)")
    add_switch("is_symmetric", True, "q4 and q4f16: no zero points (default: true)")
    add("accuracy_level", type=int, choices=range(5), default=0, help="q4 and q4f16: MatMulNBits's attribute")
    add("quant_type", type=int, choices=(0, 1), default=1, help="bnb4: 0 is FP4, and 1 is NF4 (default)")
    add("op_block_list", nargs="+", default=[], metavar="OP", help="op types to keep from 8 bits and float16")
    add_switch("skip_onnxslim", False, "quantize the graphs as they are")
    add("calibration", type=Path, metavar="DATA", help="text, images, audio or .npz files, for the steps")
    add("samples", type=count, metavar="N", help="how many samples to calibrate on")
    add(
        "data",
        type=Path,
        metavar="DATA",
        help="what to check on (default: --calibration, else made-up inputs)",
    )
    add("column", metavar="NAME|N", help="the field or column of DATA that holds the text")
    add("length", type=count, metavar="N", help="cut text into samples of at most N tokens")
    add("tokenizer", metavar="SOURCE", help="what reads the text in DATA (default: the model's)")
    add("preprocessor", metavar="SOURCE", help="the same for images and audio")
    add("least_sqnr", type=_decibels, metavar="DB", help="what a variant must reach (default: by mode)")
    add(
        "check_with",
        action="append",
        default=[],
        metavar="PYTHON",
        help="also check in the ONNX Runtime of this interpreter; may be repeated",
    )
    add("markdown", type=Path, metavar="FILE.md", help="also write the summary as Markdown")


def options_from(arguments: argparse.Namespace) -> "wrapq.VariantOptions":
    return wrapq.VariantOptions(
        per_channel=arguments.per_channel,
        reduce_range=arguments.reduce_range,
        block_size=arguments.block_size,
        symmetric=arguments.is_symmetric,
        accuracy_level=arguments.accuracy_level,
        quant_type=arguments.quant_type,
        op_block_list=arguments.op_block_list,
    )


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise argparse.ArgumentTypeError(f"'{text}' is neither true nor false")
    return _TRUTHS[text.lower()]


def _decibels(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise argparse.ArgumentTypeError(f"'{text}' is not a number of decibels")
