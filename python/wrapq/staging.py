"""Output files that take their names only once they are known to be good."""

import contextlib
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
        # The named file comes last, so that a model never names external data that is not there.
        for file in sorted(Path(folder).iterdir(), key=lambda file: file == draft):
            destination = output.with_name(file.name).resolve()
            destination.parent.mkdir(parents=True, exist_ok=True)
            if destination.exists():
                shutil.copymode(destination, file)
            shutil.move(file, destination)


def nearest_folder(path: Path) -> Path:
    """The closest of the path's parents that exists."""
    return next(parent for parent in path.absolute().parents if parent.exists())
