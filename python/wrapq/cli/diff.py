"""`wrapq diff`."""

import argparse
import json
from pathlib import Path
from typing import Any

import wrapq


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, metavar="A.onnx")
    parser.add_argument("second", type=Path, metavar="B.onnx")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    difference = wrapq.diff(arguments.first, arguments.second)
    return {**json.loads(difference.to_json()), "text": str(difference)}


def summary(result: dict[str, Any]) -> str:
    return str(result["text"])
