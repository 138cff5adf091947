"""The folder beside the output from which a killed run resumes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from wrapq import _C

# The steps' entries, and one that a killed run left half written.
_OWN_FILES = ("[0-9a-f]" * 16 + "-[0-9]*.safetensors", ".wrapq-*.tmp")


@contextlib.contextmanager
def journal_for(output: Path, is_writer: bool) -> Iterator[Path]:
    """The folder, which goes after success."""
    folder = output.absolute().with_name(f"{output.name}.resume")
    if folder.exists() and not folder.is_dir():
        raise _C.Error(f"'{folder}' is where the steps keep their work, and it is no folder. Move it away.")
    yield folder
    if is_writer:
        _remove(folder, [folder])


@contextlib.contextmanager
def undone_by_refusal(folder: Path, is_writer: bool) -> Iterator[None]:
    """Data that calibration refuses leaves no trace. An earlier run's work is spared."""
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield
    except _C.Error:
        if is_writer and new_folders:
            _remove(folder, new_folders)
        raise


def _remove(journal: Path, folders: list[Path]) -> None:
    """Deletes the journal's files, and then those of `folders` that hold nothing else."""
    for pattern in _OWN_FILES:
        for file in journal.glob(pattern):
            file.unlink()
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()
