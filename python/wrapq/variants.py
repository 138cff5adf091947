"""The variants of an ONNX model that Transformers.js loads."""

import os

from wrapq import _C
from wrapq.batches import Data, calls_in
from wrapq.export import ExportResult
from wrapq.onnx_model import OnnxModel
from wrapq.shells.text_model import Progress

# What Transformers.js expects at the end of each mode's file name.
VARIANT_SUFFIXES: dict[str, str] = dict(_C.variant_suffixes())


class Variants:
    """Writes a float model in any of the modes. With `calibration`, the steps run."""

    def __init__(
        self, model: OnnxModel, options: _C.VariantOptions | None = None, calibration: Data | None = None
    ) -> None:
        batches = [] if calibration is None else [model.batch_for(call) for call in calls_in(calibration)]
        self.native = _C.Variants(model.native, options or _C.VariantOptions(), batches)

    def write(
        self,
        mode: str,
        path: str | os.PathLike[str],
        *,
        max_file_bytes: int | None = None,
        progress: Progress | None = None,
    ) -> ExportResult:
        """A mode that rounds as the one before it did is only written."""
        return ExportResult(*self.native.write(mode, path, max_file_bytes, progress))
