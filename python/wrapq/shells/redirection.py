"""Modules that keep their own class and forward, while one of the functions that they call is replaced."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wrapq.shells.base import HIDDEN_SHELL, uncompiled
from wrapq.shells.layers import Conv, LayerShell, QuantConv, QuantEmbedding, QuantLinear

# Takes the module, the function and its arguments. Gives None where the function itself must run.
Handler = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_PLAIN = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_ARGUMENTS: dict[Callable[..., Any], tuple[str, ...]] = {
    F.linear: _PLAIN[:3],
    F.embedding: ("input", "weight", "padding_idx", "max_norm"),
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _PLAIN),
    **dict.fromkeys((torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d), _TRANSPOSED),
}


class _Redirecting(TorchFunctionMode):
    def __init__(self, module: nn.Module, handler: Handler) -> None:
        super().__init__()
        self._module, self._handler = module, handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._handler(self._module, func, args, kwargs or {})
        return func(*args, **(kwargs or {})) if result is None else result


@uncompiled
def _run_redirected(module: nn.Module, patched: Any, handler: Handler, /, *args: Any, **kwargs: Any) -> Any:
    with _Redirecting(module, handler):
        return patched(*args, **kwargs) if patched else type(module).forward(module, *args, **kwargs)


def redirect(module: nn.Module, handler: Handler) -> None:
    """Shows `handler` each torch function that the module's forward calls. Hooks run as before."""
    vars(module)["forward"] = partial(_run_redirected, module, vars(module).get("forward"), handler)


def hide_shell_in(layer: nn.Linear | nn.Embedding | Conv) -> None:
    """Quantizes a subclass, or a layer with hooks, wherever its forward applies the weight as its base would."""
    shell: LayerShell[Any]
    if isinstance(layer, nn.Linear):
        shell = QuantLinear(layer)
    elif isinstance(layer, nn.Embedding):
        shell = QuantEmbedding(layer)
    else:
        bare = copy.copy(layer)
        if layer.padding_mode != "zeros":  # The forward pads first.
            bare.padding_mode, bare.padding = "zeros", (0,) * len(layer.stride)
        shell = QuantConv(bare)
    shell.borrow(layer._parameters)
    vars(layer)[HIDDEN_SHELL] = shell
    redirect(layer, _to_hidden_shell)


def _to_hidden_shell(
    layer: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    if function not in _ARGUMENTS:
        return None
    given = dict(zip(_ARGUMENTS[function], args, strict=False)) | kwargs
    shell: LayerShell[Any] = vars(layer)[HIDDEN_SHELL]
    if given.get("weight") is not layer.weight or given.get("bias") is not layer._parameters.get("bias"):
        return None
    if isinstance(shell, QuantConv):
        fits = _has_same_window(shell, given, transposed=_ARGUMENTS[function] is _TRANSPOSED)
    else:
        own = F.linear if isinstance(shell, QuantLinear) else F.embedding
        fits = function is own and given.get("max_norm") is None
    return shell.forward(given["input"]) if fits else None


def _has_same_window(shell: QuantConv, given: dict[str, Any], transposed: bool) -> bool:
    axes = shell.weight.dim() - 2

    def per_axis(value: Any) -> Any:
        values = (value,) if isinstance(value, int) else value
        return values if isinstance(values, str) else tuple(values) * (axes // len(values))

    usual = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "groups": 1}
    own = vars(shell)
    return transposed == own["transposed"] and all(
        per_axis(given.get(name, default)) == per_axis(own[name]) for name, default in usual.items()
    )
