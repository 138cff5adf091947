"""save and load."""

import os

import torch
from torch import Tensor, nn

from wrapq import _C, hub
from wrapq.pipeline import equip
from wrapq.placing import shelled_copy
from wrapq.shells.norms import follow_folds
from wrapq.views import as_model


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a converted model's recipe, scales, packed weights and other tensors, as safetensors and JSON."""
    _C.save(as_model(model), folder, _state_tensors(model))


def load(folder: str | os.PathLike[str], model: nn.Module | hub.Source) -> nn.Module:
    """A new converted model with the saved one's outputs. `model` gives the architecture, and is left as it was.

    It is a float model as `prepare` takes it, or a Hugging Face name or folder.
    """
    with torch.inference_mode(False):
        loaded = shelled_copy(model, "load")
        view = as_model(loaded)
        _C.load(folder, view, _state_tensors(loaded))
    follow_folds(loaded, view)
    equip(loaded)
    return loaded


def _state_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The tensors behind the `state_dict`. A module that is used twice gives them once."""
    return {
        name: tensor
        for prefix, module in model.named_modules()
        for name, tensor in (
            *module.named_parameters(prefix, recurse=False, remove_duplicate=False),
            *module.named_buffers(prefix, recurse=False, remove_duplicate=False),
        )
        if name.rpartition(".")[2] not in module._non_persistent_buffers_set
    }
