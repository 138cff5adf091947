"""Puts shells in place of a model's modules."""

import copy
import os
from collections.abc import Callable
from typing import Any

from torch import nn

from wrapq import _C, hub
from wrapq.onnx_model import OnnxModel, names_onnx_file
from wrapq.shells.base import Wrapper, outermost_shells
from wrapq.shells.blocks import QuantAttention, QuantDecoderLayer, QuantMlp
from wrapq.shells.layers import QuantConv, QuantEmbedding, QuantLinear
from wrapq.shells.text_model import QuantTextModel, decoder_names, is_transformers_part
from wrapq.shells.transformers_decoder import TransformersDecoder

_BLOCKS: dict[str, Callable[[nn.Module], Wrapper[Any]]] = {
    "DecoderLayer": QuantDecoderLayer,
    "Attention": QuantAttention,
    "MLP": QuantMlp,
}
# By exact type: a subclass may compute anything.
_LAYERS: dict[type, Callable[[Any], Wrapper[Any]]] = {
    nn.Linear: QuantLinear,
    nn.Embedding: QuantEmbedding,
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), QuantConv),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), QuantConv),
}
# These read their children's weights without calling them.
_READ_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise _C.Error(f"a model is a torch.nn.Module, not a {type(model).__name__}.")


def shelled_copy(model: nn.Module | hub.Source, verb: str) -> nn.Module:
    """A float model with shells in place, which shares nothing with `model`. `verb` begins any error."""
    if isinstance(model, str | os.PathLike):
        return OnnxModel(model) if names_onnx_file(model) else QuantTextModel.from_pretrained(model)
    if isinstance(model, OnnxModel) and model.native.recipe is None:
        return model.float_copy()
    require_module(model)
    kind = type(model).__name__
    if isinstance(model, OnnxModel) or any(
        shell.native.prepared for shell in outermost_shells(model).values()
    ):
        raise _C.Error(f"{verb}: this {kind} is already prepared. Give the float model instead.")
    shelled = _place_shells(copy.deepcopy(model))
    if not outermost_shells(shelled):
        raise _C.Error(
            f"{verb}: this {kind} has nothing to quantize. It needs a wrapper, or a plain Linear, "
            "convolution or Embedding that its owner calls."
        )
    return shelled


def _place_shells(model: nn.Module) -> nn.Module:
    """Changes `model` in place, and returns it or the shell that replaces it whole."""
    if hasattr(model, "base_model_prefix") and len(decoder_names(model)) == 1:
        return TransformersDecoder(model).install(model)
    for part, shell in _BLOCKS.items():
        if is_transformers_part(model, part):
            return shell(model).train(model.training)
    return _with_layer_shells(model, {})


def _with_layer_shells(module: nn.Module, shells: dict[nn.Module, nn.Module]) -> nn.Module:
    if isinstance(module, (Wrapper, *_READ_WEIGHTS)):
        return module
    if _is_plain_layer(module):
        if module not in shells:  # A layer that is used twice has one shell.
            shells[module] = _LAYERS[type(module)](module)
        return shells[module]
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = _with_layer_shells(child, shells)
    return module


def _is_plain_layer(module: nn.Module) -> bool:
    """Whether a shell computes all that `module` does. It would not run its hooks or a patched forward."""
    altered = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) in _LAYERS and not altered and getattr(module, "max_norm", None) is None


def bare_layers(model: nn.Module) -> list[str]:
    """The names of the modules outside every shell that hold a weight matrix."""
    covered = {part for shell in outermost_shells(model).values() for part in shell.modules()}
    return [
        name or type(module).__name__
        for name, module in model.named_modules()
        if module not in covered
        and any(
            ("weight" in own or name.endswith("parametrizations.weight")) and tensor.dim() > 1
            for own, tensor in module.named_parameters(recurse=False)
        )
    ]
