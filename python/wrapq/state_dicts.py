"""Puts the quantizers into a prepared model's `state_dict`, and takes them out again."""

from typing import Any

import torch
from torch import Tensor, nn

from wrapq import _C
from wrapq.shells.norms import follow_folds
from wrapq.training import GAIN_SUFFIX, learned_gains, register_gains
from wrapq.views import as_model

_PREFIX = "wrapq."
_DESCRIPTION = "description"
# What the hook before the parameters leaves for the one after them.
_ARRIVED = "_wrapq_arrived"


def install_state_hooks(model: nn.Module) -> None:
    model.register_state_dict_post_hook(_add_state)
    model.register_load_state_dict_pre_hook(_take_state)
    model.register_load_state_dict_post_hook(_restore_state)


def _drop_gains(state: dict[str, Any], prefix: str) -> None:
    """They are parameters only so that optimizers find them, and travel with their quantizers."""
    for key in [key for key in state if key.startswith(prefix) and key.endswith(GAIN_SUFFIX)]:
        del state[key]


def _add_state(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    model = as_model(module)
    if not (model.converted or model.stepped or any(each.has_data for each in _C.quantizers(model))):
        return
    _drop_gains(state, prefix)
    description, tensors = _C.snapshot(model)
    tensors[_DESCRIPTION] = torch.frombuffer(bytearray(description.encode()), dtype=torch.uint8)
    state.update({prefix + _PREFIX + name: tensor.detach().contiguous() for name, tensor in tensors.items()})


def _take_state(module: nn.Module, state: dict[str, Any], prefix: str, *_rest: object) -> None:
    start = prefix + _PREFIX
    arrived = {key.removeprefix(start): state.pop(key) for key in list(state) if key.startswith(start)}
    if arrived and (_DESCRIPTION not in arrived or arrived[_DESCRIPTION].dtype != torch.uint8):
        raise _C.Error(f"load_state_dict: the quantizers need the bytes of '{start}{_DESCRIPTION}'.")
    vars(module)[_ARRIVED] = arrived


def _restore_state(module: nn.Module, keys: Any) -> None:
    """After the parameters, which the codes are then taken to stand for."""
    keys.missing_keys[:] = [key for key in keys.missing_keys if not key.endswith(GAIN_SUFFIX)]
    arrived: dict[str, Tensor] = vars(module).pop(_ARRIVED, {})
    if not arrived:
        return
    model, gains = as_model(module), learned_gains(module)
    description = arrived.pop(_DESCRIPTION).cpu().numpy().tobytes().decode(errors="replace")
    with torch.inference_mode(False):
        _C.restore(
            model,
            description,
            {name: tensor.detach().to("cpu", copy=True) for name, tensor in arrived.items()},
        )
        follow_folds(module, model)
        register_gains(module, gains)
