"""Output files that take their names only once they are known to be good."""

import contextlib
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Path]:
    """A path of the same name in a hidden folder. After success, all that is in that folder moves into place.

    Like a plain write, it goes through symbolic links and keeps an earlier file's permissions.
    """
    # A rename is atomic only within one file system.
    with (
        tempfile.TemporaryDirectory(prefix=".wrapq-", dir=nearest_folder(output.resolve())) as folder,
        contextlib.ExitStack() as cleanup,
    ):
        draft = Path(folder, output.name)
        yield draft
        ready = {}
        for file in Path(folder).iterdir():
            destination = output.with_name(file.name).resolve()
            destination.parent.mkdir(parents=True, exist_ok=True)
            if destination.exists():
                shutil.copymode(destination, file)
            ready[destination] = _hidden_beside(destination)
            cleanup.callback(ready[destination].unlink, missing_ok=True)
            shutil.move(file, ready[destination])
        _rename_together(ready.pop(output.resolve()), output.resolve(), ready)


def _hidden_beside(file: Path) -> Path:
    return file.with_name(f".wrapq-{secrets.token_hex(8)}.tmp")


def _rename_together(draft: Path, output: Path, parts: dict[Path, Path]) -> None:
    """The earlier output leaves first, so a kill can leave no model, but never one beside the wrong data."""
    earlier = _hidden_beside(output)
    try:
        if parts and output.is_file():
            output.replace(earlier)
        for destination, part in parts.items():
            part.replace(destination)
    finally:
        if not any(part.exists() for part in parts.values()):
            draft.replace(output)
            earlier.unlink(missing_ok=True)
        elif earlier.exists():
            earlier.replace(output)


def nearest_folder(path: Path) -> Path:
    """The closest of the path's parents that exists."""
    return next(parent for parent in path.absolute().parents if parent.exists())
