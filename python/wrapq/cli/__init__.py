"""The `wrapq` command. Each subcommand is a module with `add_arguments`, `run` and `summary`.

A result whose `passed` is false is printed like any other, and the command exits with 1.
"""

import argparse
import csv
import importlib
import json
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import wrapq
from wrapq.cli.ranks import joined_ranks, own_rank

# A module is imported only once its command is chosen, since that imports torch.
_COMMANDS = {
    "quantize": "Quantize a model, write it for its runtime, and say what that cost.",
    "compare": "Compare a quantized ONNX file with its float model: error, size and speed.",
    "inspect": "Show how an ONNX file from any tool is quantized, and the recipe that would make it.",
    "diff": "Show what differs between two quantized ONNX files of one network.",
    "study": "Find out whether a recipe is worth shipping, and on which parts of the model.",
    "variants": "Write every Transformers.js variant of a model, and check each against float.",
}
_FAILED = 1
_BAD_INPUT = 2
_INTERRUPTED = 130
# The csv module's own limit is less than one long document.
_MAX_CELL_CHARACTERS = 1 << 26


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say("error", f"{message}. See '{self.prog} --help'.")
        raise SystemExit(_BAD_INPUT)


def _module_of(command: str) -> Any:
    return importlib.import_module(f"wrapq.cli.{command}")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="wrapq", description="Post-training quantization.")
    parser.add_argument("--version", action="version", version=f"wrapq {wrapq.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _COMMANDS.items():
        arguments = commands.add_parser(name, help=purpose, description=purpose)
        if name in argv[:1]:
            _module_of(name).add_arguments(arguments)
            arguments.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser.parse_args(argv)


def _say(kind: str, message: object) -> None:
    # Another rank speaks only to report an error, which may be its alone.
    speaker = f"wrapq (rank {rank})" if (rank := own_rank()) else "wrapq"
    print(f"{speaker}: {kind}:", *str(message).splitlines(), file=sys.stderr)


def _run(arguments: argparse.Namespace) -> int:
    command = _module_of(arguments.command)
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    with joined_ranks(), warnings.catch_warnings(record=True) as caught:
        result: dict[str, Any] = command.run(arguments)
    if own_rank() != 0:
        return 0
    result["warnings"] = [str(warning.message) for warning in caught]
    for message in result["warnings"]:
        _say("warning", message)
    print(json.dumps(result, indent=2) if arguments.json else command.summary(result))
    return 0 if result.get("passed", True) else _FAILED


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    try:
        return _run(_parse(sys.argv[1:] if argv is None else argv))
    except SystemExit as done:  # After --help, --version or a mistake in the arguments.
        return int(done.code or 0)
    except KeyboardInterrupt:
        _say("error", "interrupted.")
        return _INTERRUPTED
    except (wrapq.Error, OSError) as error:
        _say("error", error)
        return _BAD_INPUT
