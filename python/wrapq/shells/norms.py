"""Batch norms, which stop computing once the layer before them does their work."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from wrapq import _C
from wrapq.shells.redirection import redirect

# What a folded norm needs to come back: the forward that it was patched with, and which parameters trained.
_BEFORE_FOLDING = "_wrapq_before_folding"


def has_statistics(module: nn.Module) -> bool:
    """Detection models have frozen batch norms of their own classes, which only these tensors give away."""
    return all(isinstance(getattr(module, name, None), Tensor) for name in ("running_mean", "running_var"))


def is_frozen_norm(module: nn.Module) -> bool:
    return has_statistics(module) and not isinstance(module, _BatchNorm) and not module._modules


def terms_of(norm: Any) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, float]:
    """The mean, the variance, the gain, the shift and the epsilon."""
    gain, shift = getattr(norm, "weight", None), getattr(norm, "bias", None)
    return norm.running_mean, norm.running_var, gain, shift, getattr(norm, "eps", 1e-5)


def follow_folds(root: nn.Module, model: _C.Model) -> None:
    """Switches off the norms that the model's layers name as folded, and no others."""
    folded = {layer.folded_norm for layer in model.layers()} - {""}
    for name, module in root.named_modules():
        if name in folded and has_statistics(module):
            folded.remove(name)
            _switch_off(module)
        elif _BEFORE_FOLDING in vars(module):
            _switch_on(module)
    if folded:
        raise _C.Error(f"the model has no batch norm '{min(folded)}', so it is not the one that was saved.")


def _switch_off(norm: nn.Module) -> None:
    if _BEFORE_FOLDING in vars(norm):
        return
    trained = [name for name, parameter in norm.named_parameters(recurse=False) if parameter.requires_grad]
    vars(norm)[_BEFORE_FOLDING] = vars(norm).get("forward"), trained
    for name in trained:
        norm.get_parameter(name).requires_grad_(False)
    if is_frozen_norm(norm) or type(norm).forward is _BatchNorm.forward:
        vars(norm)["forward"] = _unchanged
    else:  # A subclass may go on to an activation.
        redirect(norm, _skip_batch_norm)


def _switch_on(norm: nn.Module) -> None:
    patched, trained = vars(norm).pop(_BEFORE_FOLDING)
    del vars(norm)["forward"]
    if patched is not None:
        vars(norm)["forward"] = patched
    for name in trained:
        norm.get_parameter(name).requires_grad_()


def _unchanged(input: Tensor) -> Tensor:
    return input


def _skip_batch_norm(norm: Any, function: Any, args: tuple[Any, ...], _kwargs: dict[str, Any]) -> Any:
    return args[0] if function is F.batch_norm and args[1] is norm.running_mean else None
