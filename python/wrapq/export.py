"""ONNX export."""

import os
from pathlib import Path
from typing import NamedTuple

from torch import nn

from wrapq import _C
from wrapq.batches import Batch, Call
from wrapq.shells.text_model import Progress
from wrapq.views import as_model, transformers_decoder, view_of


class ExportResult(NamedTuple):
    """The model's file, then its external data if it has any, and their size together."""

    files: list[Path]
    bytes: int
    # How many constants, such as masks, were brought within the range of float16.
    clamped: int


def check_exportable(model: nn.Module, length: int | None = None) -> None:
    """Raises if a prepared model has no ONNX form, so that no calibration is wasted on it."""
    _require_own_head(model)
    _C.check_exportable(as_model(model), length)


def export_onnx(
    model: nn.Module,
    path: str | os.PathLike[str],
    example: Batch | None = None,
    length: int | None = None,
    *,
    max_file_bytes: int | None = None,
    progress: Progress | None = None,
) -> ExportResult:
    """Writes a converted model as QDQ ONNX, or an unprepared wrapper as float32.

    A text model or an ONNX file needs no `example`; a `length` fixes a text model's shapes. The weights of a model larger than
    `max_file_bytes` (2 GB) go to a second file.
    """
    view = view_of(model)
    _require_own_head(model)
    is_text = isinstance(view.model, _C.DecoderModel)
    batch = None if example is None or is_text else view.batch_for(Call.of(example))
    return ExportResult(*_C.export_onnx(view.model, path, batch, length, max_file_bytes, progress))


def _require_own_head(model: nn.Module) -> None:
    """The file ends with the decoder or its `lm_head`, so with any other head it would be another model."""
    decoder = transformers_decoder(model)
    if decoder is None or decoder is model or decoder.outer_modules:
        return
    if any(isinstance(child, nn.Linear) for child in model.children()):
        raise _C.Error(
            f"export_onnx: the head of a {type(model).__name__} cannot be exported. "
            f"For its decoder alone, export its module '{decoder.native.prefix}'."
        )
