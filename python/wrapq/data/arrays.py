"""Batches stored as `.npz` files, one a file, keyed by input name."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from wrapq import _C


def batch_files(path: Path) -> list[Path]:
    """The `.npz` files in a folder, by name and without hidden ones, or the file itself."""
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz" and file.name[0] != ".")


def read_batches(path: Path, count: int | None = None) -> list[dict[str, Tensor]]:
    """The first `count` batches, or all."""
    files = batch_files(path)
    if not files:
        raise _C.Error(f"the folder '{path}' holds no .npz file. Give it some, or name a text file.")
    return [_read_batch(file) for file in files[:count]]


def _read_batch(file: Path) -> dict[str, Tensor]:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            batch = {name: _tensor(archive[name]) for name in archive.files}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise _C.Error(
            f"'{file}' is not a .npz file of numbers ({error}). Write it with numpy.savez."
        ) from None
    if "input_ids" not in batch and "inputs_embeds" not in batch:
        raise _C.Error(
            f"'{file}' holds {sorted(batch)}, but no 'input_ids'. Name each array after its input."
        )
    return batch


def _tensor(stored: object) -> Tensor:
    """NumPy's types vary with the platform and the writer, so each kind becomes the one that models take."""
    array = np.asarray(stored)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"an array is of type {array.dtype}")
    return torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))
