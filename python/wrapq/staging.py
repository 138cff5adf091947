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
    with tempfile.TemporaryDirectory(prefix=".wrapq-", dir=nearest_folder(output.resolve())) as folder:
        draft = Path(folder, output.name)
        yield draft
        moves = {file: output.with_name(file.name).resolve() for file in Path(folder).iterdir()}
        for file, destination in moves.items():
            destination.parent.mkdir(parents=True, exist_ok=True)
            if destination.exists():
                shutil.copymode(destination, file)
        named = moves.pop(draft)
        # So a kill can leave no model, but never one beside another's external data.
        with _set_aside(named) if moves and named.is_file() else contextlib.nullcontext():
            for file, destination in moves.items():
                shutil.move(file, destination)
        shutil.move(draft, named)


@contextlib.contextmanager
def _set_aside(file: Path) -> Iterator[None]:
    aside = file.rename(file.with_name(f".wrapq-{secrets.token_hex(8)}.old"))
    try:
        yield
    except OSError:
        aside.replace(file)
        raise
    aside.unlink()


def nearest_folder(path: Path) -> Path:
    """The closest of the path's parents that exists."""
    return next(parent for parent in path.absolute().parents if parent.exists())
