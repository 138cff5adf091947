"""Post-training quantization: prepare, calibrate, convert, compare and export."""

import importlib
import sys

import lazy_loader

from wrapq._built import checked_version

__version__ = checked_version()
_find, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _load() -> None:
    """All at once, since modules register their wrappers as they are imported."""
    globals().update({name: _find(name) for name in __all__})


def __getattr__(name: str) -> object:
    importlib.import_module("torch")  # It loads LibTorch, which the extension links.
    if name in __all__:
        _load()
    return _find(name)


# Only importing torch is worth putting off. With it here, `torch.ops.wrapq` should be too.
if "torch" in sys.modules:
    _load()
