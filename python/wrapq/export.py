"""ONNX export."""

import os
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

from torch import nn

from wrapq import _C
from wrapq.batches import Batch, Call
from wrapq.outline import DynamicAxes, write_outline
from wrapq.shells.base import outermost_shells
from wrapq.shells.layers import LayerShell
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
    dynamic_axes: DynamicAxes | None = None,
    exporter: Literal["torch", "trace"] | None = None,
    max_file_bytes: int | None = None,
    progress: Progress | None = None,
) -> ExportResult:
    """Writes a converted model as QDQ ONNX, or an unprepared wrapper as float32.

    A text model or an ONNX file needs no `example`; a `length` fixes a text model's shapes. The weights of a
    model larger than `max_file_bytes` (2 GB) go to a second file.

    Any other module goes through `torch.onnx.export`, with `dynamic_axes` as that takes them: by default the batch.
    The exporter "trace" is C++'s, which is quicker and knows fewer ops. Only it takes a decoder's parts.
    """
    view = view_of(model)
    _require_own_head(model)
    if _goes_through_torch(model, view.model, exporter) and example is not None and _is_final(view.model):
        _C.check_exportable(view.model, length)
        with tempfile.TemporaryDirectory() as folder:
            outline = Path(folder) / "outline.onnx"
            write_outline(model, Call.of(example), dynamic_axes, outline)
            return ExportResult(*_C.export_outline(view.model, outline, path, max_file_bytes, progress))
    if dynamic_axes is not None and _is_final(view.model):
        raise _C.Error(
            "export_onnx: dynamic_axes needs an example, and a module that goes through torch's exporter."
        )
    is_text = isinstance(view.model, _C.DecoderModel)
    batch = None if example is None or is_text else view.batch_for(Call.of(example))
    return ExportResult(*_C.export_onnx(view.model, path, batch, length, max_file_bytes, progress))


def _is_final(model: _C.Model) -> bool:
    """C++ refuses any other at once, and says why."""
    return model.recipe is None or (model.converted and not model.training)


def _goes_through_torch(module: nn.Module, model: _C.Model, exporter: str | None) -> bool:
    if exporter not in (None, "torch", "trace"):
        raise _C.Error(f"export_onnx: the exporter is 'torch' or 'trace', not {exporter!r}.")
    is_possible = isinstance(model, _C.ModuleModel) and all(
        isinstance(shell, LayerShell) for shell in outermost_shells(module).values()
    )
    if exporter == "torch" and not is_possible:
        raise _C.Error("export_onnx: torch's exporter cannot see into a decoder, its parts or an ONNX file.")
    return exporter == "torch" or (exporter is None and is_possible and model.recipe is not None)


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
