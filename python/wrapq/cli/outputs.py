"""Checks on the paths that a command will write."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from wrapq import _C
from wrapq.foreign import refusing
from wrapq.staging import nearest_folder


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Raises unless all `outputs` can be written without harm. Nothing is created."""
    for output in outputs:
        _check_output(output, inputs)
    for first, second in itertools.permutations(outputs, 2):
        if second.resolve().is_relative_to(first.resolve()):
            raise _C.Error(f"'{first}' and '{second}' would overwrite each other. Choose another path.")


def _check_output(output: Path, inputs: Sequence[Path]) -> None:
    if output.is_symlink() and not output.exists():
        with refusing(f"cannot write '{output}'"):
            output.resolve()  # Links may form a loop.
    if output.is_dir():
        raise _C.Error(f"cannot write '{output}': it is a folder. Name a file in it.")
    if output.exists() and not output.is_file():
        raise _C.Error(f"cannot write '{output}': it is not a regular file. Choose another path.")
    if output.exists() and any(path.exists() and path.samefile(output) for path in inputs):
        raise _C.Error(f"the output '{output}' would overwrite an input. Choose another path.")
    _check_writable(output)


def check_output_folder(folder: Path, outputs: Sequence[Path]) -> None:
    """The same for a folder that is written along with the files `outputs`."""
    if folder.exists() and not folder.is_dir():
        raise _C.Error(f"cannot write into '{folder}': it is not a folder. Choose another path.")
    for output in outputs:
        if folder.resolve().is_relative_to(output.resolve()):
            raise _C.Error(f"'{output}' cannot be both the output file and a folder. Choose another path.")
    _check_writable(folder / "wrapq.json")


def _check_writable(output: Path) -> None:
    folder = nearest_folder(output.resolve())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _C.Error(f"cannot write '{output}' in '{folder}': {error.strerror}.") from None
