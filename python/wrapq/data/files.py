"""What kind of data a path holds, and in which files."""

import enum
import itertools
import os
from pathlib import Path

from wrapq import _C


class Kind(enum.Enum):
    ARRAYS = ".npz files"
    IMAGES = "images"
    AUDIO = "audio"
    TEXT = "text"


_ENDINGS = {
    Kind.ARRAYS: ".npz",
    Kind.IMAGES: ".avif .bmp .gif .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp",
    Kind.AUDIO: ".flac .mp3 .ogg .wav",
}
_KINDS = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}


def data_files(path: Path) -> tuple[Kind, list[Path]]:
    """A file, or those in a folder by name, without hidden and stray ones."""
    if not path.exists():
        raise _C.Error(f"there is no file or folder '{path}' to read data from.")
    if not path.is_dir():
        return _kind_of(path) or Kind.TEXT, [path]
    # Batches are never sorted into folders, and those of another run may well lie below.
    if arrays := [file for file in _visible(path) if _kind_of(file) is Kind.ARRAYS]:
        return Kind.ARRAYS, arrays
    media = _media_below(path)
    kinds = {kind for file in media if (kind := _kind_of(file))}
    if not kinds:
        raise _C.Error(
            f"the folder '{path}' holds no .npz file, image or audio file. Give it some, or name a text file."
        )
    # An album's cover, or a clip among photographs, is a stray file too.
    kind = max(sorted(kinds, key=str), key=lambda kind: sum(_kind_of(file) is kind for file in media))
    return kind, [file for file in media if _kind_of(file) is kind]


def _kind_of(file: Path) -> Kind | None:
    return _KINDS.get(file.suffix.lower())


def _visible(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if not file.name.startswith(".") and not file.is_dir())


def _media_below(top: Path) -> list[Path]:
    """Folders take turns, so that the first few files of a set that is sorted by class cover many classes."""
    groups = []
    for folder, children, _ in os.walk(top):
        children[:] = sorted(child for child in children if not child.startswith("."))
        groups.append(
            [file for file in _visible(Path(folder)) if _kind_of(file) in (Kind.IMAGES, Kind.AUDIO)]
        )
    return [file for turn in itertools.zip_longest(*groups) for file in turn if file is not None]
