"""verdict."""

from torch import nn

from wrapq import _C
from wrapq.batches import Data
from wrapq.shells.text_model import Progress
from wrapq.views import calibration_view


def verdict(model: nn.Module, data: Data | None = None, *, progress: Progress | None = None) -> _C.Verdict:
    """Measures a converted model against its float self, grades it, and names its worst tensors.

    Without `data` it takes a few samples that calibration kept, or else text that the model writes.
    """
    view = calibration_view(model)
    return _C.verdict(view.model, view.source_of(data), progress)
