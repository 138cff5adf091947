"""Reads calibration data as people have it: `.npz` batches, images, audio and text."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from wrapq import _C, hub
from wrapq.data.arrays import read_arrays, read_decoder_arrays
from wrapq.data.files import Kind, data_files
from wrapq.data.inputs import Feed, GraphInput, GraphModel, fitted, in_batches
from wrapq.data.media import audio_reader, image_reader
from wrapq.data.texts import has_columns
from wrapq.data.tokens import decoder_windows, record_reader
from wrapq.onnx_model import OnnxModel

DEFAULT_WINDOWS = 16
_DEFAULT_SAMPLES = {Kind.ARRAYS: None, Kind.IMAGES: 32, Kind.AUDIO: 32, Kind.TEXT: 128}


@dataclass(frozen=True)
class Batches:
    """Batches that are read on demand, as often as needed. Each is a dict of tensors by input name."""

    _read: Callable[[], Iterable[Feed]]
    # How many files, or windows of text, they are made of.
    samples: int

    def __iter__(self) -> Iterator[Feed]:
        return iter(self._read())


def read_batches(
    path: hub.Source,
    model: GraphModel | hub.Source,
    *,
    samples: int | None = None,
    column: str | None = None,
    length: int | None = None,
    tokenizer: hub.Source | None = None,
    preprocessor: hub.Source | None = None,
) -> Batches:
    """The first `samples` of a file or folder, as batches for `model`.

    `model` is an `OnnxModel` or an ONNX file, or the Hugging Face name or folder of a known decoder. `column`
    holds a table's text, and `length` is the most tokens in a sample. `tokenizer` and `preprocessor` are Hugging
    Face names, folders or JSON files, and by default those beside the model.
    """
    path = Path(path)
    for name, number in (("samples", samples), ("length", length)):
        if number is not None and number < 1:
            raise _C.Error(f"read_batches: {name} is at least 1, not {number}.")
    kind, files = data_files(path)
    files = files[: samples or _DEFAULT_SAMPLES[kind]]
    if column is not None and not has_columns(path):
        raise _C.Error(f"'{path}' has no columns: --column is for .jsonl, .csv and .tsv files.")
    if isinstance(model, str | os.PathLike) and not hub.is_onnx_name(model):
        if kind is Kind.ARRAYS:
            return _started(Batches(partial(map, read_decoder_arrays, files), len(files)), path)
        if kind is not Kind.TEXT:
            raise _C.Error(f"'{path}' holds {kind.value}, and a language model needs text or .npz files.")
        windows = decoder_windows(path, column, model, tokenizer or model, length, samples or DEFAULT_WINDOWS)
        return Batches(lambda: windows, len(windows))

    inputs, home = _inputs_and_home(model)
    if kind is Kind.TEXT:
        records = record_reader(
            path, column, inputs, home, tokenizer or home, length, samples or _DEFAULT_SAMPLES[kind]
        )
        return _for_inputs(
            path, inputs, lambda: ((path, feed) for feed in records()), sum(1 for _ in records())
        )
    if kind is Kind.ARRAYS:
        read: Callable[[Path], Feed] = partial(read_arrays, inputs=inputs)
    else:
        read = (image_reader if kind is Kind.IMAGES else audio_reader)(preprocessor or home, inputs)
    return _for_inputs(path, inputs, lambda: ((file, read(file)) for file in files), len(files))


def _inputs_and_home(model: GraphModel | hub.Source) -> tuple[list[GraphInput], Path]:
    if isinstance(model, str | os.PathLike):
        return list(OnnxModel(model).inputs), hub.home_of(Path(model))
    if not hasattr(model, "inputs"):
        raise _C.Error(
            f"read_batches: a {type(model).__name__} does not say what its inputs are. "
            "Give an ONNX model, or a decoder's Hugging Face name or folder."
        )
    return list(model.inputs), hub.home_of(Path(model.files[0]))


def _for_inputs(
    path: Path, inputs: list[GraphInput], read: Callable[[], Iterable[tuple[Path, Feed]]], samples: int
) -> Batches:
    def batches() -> Iterator[Feed]:
        feeds = (fitted(feed, inputs, file) for file, feed in read())
        return in_batches(filter(None, feeds), inputs)

    return _started(Batches(batches, samples), path)


def _started(batches: Batches, path: Path) -> Batches:
    """Reads the first, so that data of the wrong kind is refused before the work has begun."""
    if next(iter(batches), None) is None:
        raise _C.Error(f"'{path}' holds nothing to run the model on: every sample in it is empty.")
    return batches
