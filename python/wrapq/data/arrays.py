"""Batches stored as `.npz` files, one a file, keyed by input name."""

import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from wrapq import _C
from wrapq.data.inputs import Feed, GraphInput, described


def read_arrays(file: Path, inputs: Sequence[GraphInput]) -> Feed:
    """The arrays that the model takes. Spare ones, such as labels, are not read."""

    def chosen(names: list[str]) -> list[str]:
        if len(names) == len(inputs) == 1:
            return names
        if missing := [wanted for wanted in inputs if wanted.name not in names]:
            raise _C.Error(
                f"'{file}' holds {sorted(names)}, but no {described(missing)}. Name each array after its input."
            )
        return [wanted.name for wanted in inputs]

    return _read(file, chosen)


def read_decoder_arrays(file: Path) -> Feed:
    batch = _read(file, list)
    if "input_ids" not in batch and "inputs_embeds" not in batch:
        raise _C.Error(
            f"'{file}' holds {sorted(batch)}, but no 'input_ids'. Name each array after its input."
        )
    return {name: array.float() if array.is_floating_point() else array for name, array in batch.items()}


def _read(file: Path, chosen: Callable[[list[str]], list[str]]) -> Feed:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            return {name: _tensor(archive[name]) for name in chosen(archive.files)}
    except _C.Error:
        raise
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise _C.Error(
            f"'{file}' is not a .npz file of numbers ({error}). Write it with numpy.savez."
        ) from None


def _tensor(stored: object) -> Tensor:
    """NumPy's byte orders and integer types vary with the platform and the writer, and torch lacks some."""
    array = np.asarray(stored)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"an array is of type {array.dtype}")
    kind = array.dtype.newbyteorder("=") if array.dtype.kind == "f" else np.dtype(np.int64)
    return torch.from_numpy(array.astype(kind, order="C", copy=False))
