"""What can be read from a quantized ONNX file, whichever tool made it."""

import os

from wrapq import _C
from wrapq.batches import Data, calls_in
from wrapq.onnx_model import OnnxModel
from wrapq.shells.text_model import Progress

File = str | os.PathLike[str]


def inspect(path: File) -> "_C.Inspection":
    """Its quantized tensors by what they sit on, its float layers, its problems on each target and its recipe."""
    return _C.inspect(path)


def diff(first: File, second: File) -> "_C.FileDiff":
    """What differs in layout and scales. Nodes are matched by where they stand, not by name."""
    return _C.diff(first, second)


def recover_recipe(
    path: File,
    float_model: OnnxModel | File | None = None,
    data: Data | None = None,
    *,
    progress: Progress | None = None,
) -> "_C.RecoveredRecipe":
    """The recipe that gives the file's layout. The float model and data also tell which observer was used."""
    if float_model is None and data is None:
        return _C.recover_recipe(path)
    if float_model is None or data is None:
        raise _C.Error(
            "recover_recipe: ranking the observers takes both the float model and its calibration data."
        )
    model = float_model if isinstance(float_model, OnnxModel) else OnnxModel(float_model)
    batches = map(model.batch_for, calls_in(data))
    return _C.recover_recipe(path, model.native, lambda: next(batches, None), progress)
