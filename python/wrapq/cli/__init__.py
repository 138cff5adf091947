"""The `wrapq` command. Each subcommand is a module with `add_arguments`, `run` and `summary`.

A result whose `passed` is false is printed like any other, and the command exits with 1.
"""

import argparse
import csv
import json
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from wrapq import _C
from wrapq.cli import compare, diff, inspect, quantize, study, variants
from wrapq.cli.ranks import joined_ranks, own_rank

_COMMANDS = {
    "quantize": quantize,
    "compare": compare,
    "inspect": inspect,
    "diff": diff,
    "study": study,
    "variants": variants,
}
_FAILED = 1
_BAD_INPUT = 2
_INTERRUPTED = 130
# The csv module's own limit is less than one long document.
_MAX_CELL_CHARACTERS = 1 << 26


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _C.Error(f"{message}. See '{self.prog} --help'.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="wrapq", description="Post-training quantization.")
    parser.add_argument("--version", action="version", version=f"wrapq {_C.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        arguments = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(arguments)
        arguments.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _say(kind: str, message: object) -> None:
    # Another rank speaks only to report an error, which may be its alone.
    speaker = f"wrapq (rank {rank})" if (rank := own_rank()) else "wrapq"
    print(f"{speaker}: {kind}:", *str(message).splitlines(), file=sys.stderr)


def _run(argv: Sequence[str] | None) -> int:
    arguments = _parser().parse_args(argv)
    command = _COMMANDS[arguments.command]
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
        return _run(argv)
    except SystemExit as done:  # After --help or --version.
        return int(done.code or 0)
    except (_C.Error, OSError) as error:
        _say("error", error)
        return _BAD_INPUT
    except KeyboardInterrupt:
        _say("error", "interrupted.")
        return _INTERRUPTED
