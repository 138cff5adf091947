"""Puts shells in place of a model's modules."""

import copy
import os
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from wrapq import _C, hub
from wrapq.onnx_model import OnnxModel, names_onnx_file
from wrapq.shells.attention import is_plain_attention, leave_fast_path, split_attention
from wrapq.shells.base import Wrapper, outermost_shells, shell_of
from wrapq.shells.blocks import QuantAttention, QuantDecoderLayer, QuantMlp
from wrapq.shells.experts import is_fused_experts, split_experts
from wrapq.shells.layers import (
    Conv,
    QuantConv,
    QuantConv1D,
    QuantEmbedding,
    QuantLinear,
    QuantLinearPart,
    is_conv1d,
    stores_weight,
)
from wrapq.shells.redirection import hide_shell_in
from wrapq.shells.text_model import QuantTextModel, decoder_names, is_transformers_part
from wrapq.shells.transformers_decoder import TransformersDecoder

Module = TypeVar("Module", bound=nn.Module)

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
_registered: dict[type, Callable[[Any], nn.Module]] = {}


def register_wrapper(kind: type[Module], wrap: Callable[[Module], nn.Module] | None) -> None:
    """Makes `prepare` and `load` put `wrap(module)` in place of each module of the class `kind`. None undoes it.

    `wrap` is given a copy that it may change. Its result is called like that, and holds wrappers or plain layers.
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)) or not (wrap is None or callable(wrap)):
        raise _C.Error(
            f"register_wrapper takes a class of modules and a function, not {kind!r} and {wrap!r}."
        )
    if wrap is None:
        _registered.pop(kind, None)
    else:
        _registered[kind] = wrap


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
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in model.parameters()):
        raise _C.Error(f"{verb}: this {kind} has parameters without values. Load it, or run it once, first.")
    shelled = _place_shells(_copy_of(model))
    if not outermost_shells(shelled):
        raise _C.Error(
            f"{verb}: this {kind} has nothing to quantize. It needs a Linear, a convolution, an Embedding or "
            "a wrapper. See register_wrapper for layers of your own."
        )
    return shelled


def _copy_of(model: nn.Module) -> nn.Module:
    # Pruning and weight norms leave results of autograd behind, which refuse to be copied.
    results = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, results)


def _place_shells(model: nn.Module) -> nn.Module:
    """Changes `model` in place, and returns it or the shell that replaces it whole."""
    if hasattr(model, "base_model_prefix") and len(decoder_names(model)) == 1:
        return TransformersDecoder(model).install(model)
    for part, shell in _BLOCKS.items():
        if is_transformers_part(model, part):
            return shell(model).train(model.training)
    shelled = _with_layer_shells(model, {})
    _mark_heads(shelled)
    return shelled


def _with_layer_shells(module: nn.Module, done: dict[nn.Module, nn.Module]) -> nn.Module:
    if module not in done:  # A module that is used twice has one shell.
        done[module] = _with_inner_shells(_users_wrapper(module), module, done)
    return done[module]


def _with_inner_shells(module: nn.Module, wrapped: nn.Module, done: dict[nn.Module, nn.Module]) -> nn.Module:
    """`wrapped` is what a user's wrapper replaces. That may hold it, and it must not be wrapped again."""
    result = _shelled(module) if shell_of(module) is None else module
    for name, child in () if isinstance(result, Wrapper) else result._modules.items():
        if child is wrapped:
            result._modules[name] = _with_inner_shells(wrapped, wrapped, done)
        elif child is not None:
            result._modules[name] = _with_layer_shells(child, done)
    return result


def _users_wrapper(module: nn.Module) -> nn.Module:
    """What was registered for its class, or for a base whose forward it keeps. Else the module."""
    for kind in type(module).__mro__:
        if kind in _registered and getattr(kind, "forward", None) is type(module).forward:
            result = _registered[kind](module)
            if not isinstance(result, nn.Module):
                raise _C.Error(f"the wrapper registered for {kind.__name__} gave {result!r}, and no module.")
            return result if result is module else result.train(module.training)
    return module


def _shelled(module: nn.Module) -> nn.Module:
    """The shell that replaces `module`, or else the module, perhaps changed to compute through shells."""
    leave_fast_path(module)
    if is_plain_attention(module):
        split_attention(module)
    elif is_fused_experts(module):
        split_experts(module)
    elif is_conv1d(module) and stores_weight(module) and _is_bare(module):
        return QuantConv1D(module)
    elif isinstance(module, nn.Linear | nn.Embedding | Conv):
        if (
            not stores_weight(module)
            or module.weight is None
            or getattr(module, "max_norm", None) is not None
        ):
            return module
        if type(module) in _LAYERS and _is_bare(module):
            return _LAYERS[type(module)](module)
        hide_shell_in(module)
    return module


def _is_bare(layer: nn.Module) -> bool:
    """Whether a shell can stand for all of it. One would not run its hooks or a patched forward."""
    hooks = any(value for name, value in vars(layer).items() if name.endswith("_hooks"))
    additions = layer._modules or layer._buffers or layer._parameters.keys() - {"weight", "bias"}
    return not (hooks or additions or "forward" in vars(layer))


def _mark_heads(model: nn.Module) -> None:
    """A language model's head is a Linear that is tied to an embedding, or that transformers says is one."""
    shells = outermost_shells(model).values()
    tables = {shell.weight for shell in shells if isinstance(shell, QuantEmbedding)}
    getters = [
        part.get_output_embeddings for part in model.modules() if hasattr(type(part), "get_output_embeddings")
    ]
    heads = {shell_of(head) for get in getters if isinstance(head := _head_from(get), nn.Module)}
    for shell in shells:
        if isinstance(shell, QuantLinear) and (shell in heads or shell.whole_weight() in tables):
            shell.native.mark_as_head()


def _head_from(get: Any) -> object:
    try:
        return get()
    except (AttributeError, NotImplementedError):  # It asks for the input embedding, which many models lack.
        return None


def module_classes(model: object, shelled: nn.Module) -> dict[str, list[str]]:
    """For patterns: the classes of each module of `shelled`, and of the float one that it stands for."""
    classes: dict[str, list[str]] = {}
    for tree in (model, shelled):
        for name, module in tree.named_modules() if isinstance(tree, nn.Module) else ():
            names = [kind.__name__ for kind in type(module).__mro__]
            if isinstance(module, Wrapper):
                names += [kind.removeprefix("Quant") for kind in names]
            classes[name] = list(dict.fromkeys(classes.get(name, []) + names))
    return classes


def bare_layers(model: nn.Module) -> list[str]:
    """The names of the modules that hold a weight matrix which no shell computes with."""
    shells = outermost_shells(model).values()
    covered = {part for shell in shells for part in shell.modules()}
    sliced = {shell.whole_weight() for shell in shells if isinstance(shell, QuantLinearPart)}
    return [
        name or type(module).__name__
        for name, module in model.named_modules()
        if (shell_of(module) or module) not in covered
        and any(
            ("weight" in own or "proj" in own or name.endswith("parametrizations.weight"))
            and "bias" not in own
            and tensor.dim() > 1
            and tensor not in sliced
            for own, tensor in module.named_parameters(recurse=False)
        )
    ]
