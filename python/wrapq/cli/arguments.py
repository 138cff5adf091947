"""Arguments and checks that subcommands share."""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path

from wrapq import _C
from wrapq.recipes import as_recipe

_LARGEST_COUNT = 1 << 24


def count(text: str) -> int:
    """An argument's type: a whole number from 1."""
    if not text.isdecimal() or not 1 <= int(text) <= _LARGEST_COUNT:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to {_LARGEST_COUNT}")
    return int(text)


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    presets = ", ".join(_C.Recipe.presets())
    add = parser.add_argument
    add("--recipe", default="w8a8", metavar="NAME|FILE", help=f"{presets} or a JSON file (default: w8a8)")
    add("--target", metavar="T", help="the runtime: onnxruntime (default) or tensorrt")
    add("--steps", metavar="none|A,B", help="replace the recipe's steps")
    add("--kv-cache", metavar="FORMAT", help="round keys and values too, to a format such as int8")
    add("--skip", action="append", default=[], metavar="GLOB", help="leave in float; may be repeated")


def recipe_from(arguments: argparse.Namespace) -> _C.Recipe:
    recipe = as_recipe(arguments.recipe, arguments.target)
    if arguments.steps is not None:
        recipe.steps = (
            [] if arguments.steps == "none" else [step.strip() for step in arguments.steps.split(",")]
        )
    if arguments.kv_cache is not None:
        recipe.kv_cache = _C.Spec(arguments.kv_cache)
    recipe.skip = [*recipe.skip, *arguments.skip]
    recipe.validate()
    return recipe


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Raises unless `output` can be written without harm. Nothing is created."""
    if output.is_dir():
        raise _C.Error(
            f"cannot write '{output}': it is a folder. Name a file, such as '{output / 'model.onnx'}'."
        )
    if output.exists() and not output.is_file():
        raise _C.Error(f"cannot write '{output}': it is not a regular file. Choose another path.")
    if output.exists() and any(path.exists() and path.samefile(output) for path in inputs):
        raise _C.Error(f"the output '{output}' would overwrite an input. Choose another path.")
    _check_writable(output)


def check_output_folder(folder: Path, output: Path) -> None:
    """The same for a folder that is written along with the file `output`."""
    if folder.exists() and not folder.is_dir():
        raise _C.Error(f"cannot write into '{folder}': it is not a folder. Choose another path.")
    if folder.resolve().is_relative_to(output.resolve()):
        raise _C.Error(f"'{output}' cannot be both the output file and a folder. Choose another path.")
    _check_writable(folder / "wrapq.json")


def _check_writable(output: Path) -> None:
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _C.Error(f"cannot write '{output}' in '{folder}': {error.strerror}.") from None
