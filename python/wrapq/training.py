"""Quantization-aware training, in the user's own loop."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from wrapq import _C
from wrapq.onnx_model import OnnxModel
from wrapq.views import as_model

Module = TypeVar("Module", bound=nn.Module)

GAIN_SUFFIX = "quantizer_log_gain"


def begin_training(model: nn.Module, learn_scales: bool = True) -> list[nn.Parameter]:
    """Makes a converted model round its weights anew on each call, with straight-through gradients.

    With `learn_scales`, each quantizer adds a parameter to the model: the logarithm of a factor on its scale.
    They are returned too, to be given a learning rate of their own.
    """
    if isinstance(model, OnnxModel):
        raise _C.Error("begin_training: an ONNX file has no gradients. Train the PyTorch module instead.")
    _C.begin_training(as_model(model), learn_scales)
    return register_gains(model, {})


def end_training(model: Module) -> Module:
    """Fixes the learned scales and rounds the weights once, in place. Returns `model`."""
    _C.end_training(as_model(model))
    register_gains(model, {})
    return model


def learned_gains(model: nn.Module) -> dict[str, Tensor]:
    """By the names of their quantizers."""
    return {each.name: each.log_gain for each in _C.quantizers(as_model(model)) if each.log_gain is not None}


def register_gains(model: nn.Module, earlier: dict[str, Tensor]) -> list[nn.Parameter]:
    """Makes the quantizers' gains the model's parameters. An optimizer may hold `earlier`, so those stay."""
    modules = dict(model.named_modules())
    for module in modules.values():
        for name in [name for name in module._parameters if name.endswith(GAIN_SUFFIX)]:
            del module._parameters[name]
    device = next((parameter.device for parameter in model.parameters()), None)
    gains = []
    for quantizer in _C.quantizers(as_model(model)):
        if quantizer.log_gain is None:
            continue
        with torch.inference_mode(False), torch.no_grad():
            gain = earlier.get(quantizer.name)
            if not isinstance(gain, nn.Parameter) or gain.shape != quantizer.log_gain.shape:
                gain = nn.Parameter(torch.empty_like(quantizer.log_gain, device=device))
            quantizer.log_gain = gain.copy_(quantizer.log_gain)
        path = quantizer.name.rpartition(".")[0]
        path = path if path in modules else ""
        name = quantizer.name.removeprefix(path).lstrip(".").replace(".", "_").removesuffix("quantizer")
        modules[path].register_parameter(name + GAIN_SUFFIX, gain)
        gains.append(gain)
    return gains
