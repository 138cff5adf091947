"""Runs a prepared module once to learn its structure, and tells C++ what was found."""

import warnings
from typing import Any

import torch
from torch import nn

from wrapq import _C
from wrapq.batches import Call
from wrapq.dataflow import Dataflow
from wrapq.keeper import keeper_of
from wrapq.scopes import DisabledScope
from wrapq.shells.base import uncompiled
from wrapq.shells.norms import follow_folds, has_statistics, terms_of
from wrapq.structure import Structure, structure_of
from wrapq.views import as_model, is_running_for_cpp

_NAMES_SHOWN = 8


def survey_on_first_call(model: nn.Module) -> None:
    """For a model that is calibrated by calling it."""
    model.register_forward_pre_hook(_before_call, with_kwargs=True)


def end_surveying(model: nn.Module) -> None:
    for key in [key for key, hook in model._forward_pre_hooks.items() if hook is _before_call]:
        del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]


def report_failed_survey(model: nn.Module) -> None:
    """For a model that could be calibrated all the same."""
    keeper = keeper_of(model)
    if keeper is not None and keeper.failure and awaits_survey(model):
        warnings.warn(
            "convert: the model's structure could not be followed, so no layers share an input and no batch "
            f"norm is folded. The cause was {keeper.failure}",
            stacklevel=3,
        )


def awaits_survey(model: nn.Module) -> bool:
    return _before_call in model._forward_pre_hooks.values()


@uncompiled
def _before_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
    # Torch leaves out the keywords if another thread has just removed the hook.
    if kwargs is not None and not is_running_for_cpp():
        training = {part for part in model.modules() if part.training and has_statistics(part)}
        survey(model, Call(args, kwargs), _C.Peers(), training)


def survey(model: nn.Module, call: Call | None, peers: _C.Peers, training_norms: set[nn.Module]) -> None:
    """Does nothing the second time. All peers take the findings of the first that has any."""
    keeper = keeper_of(model)
    if keeper is None:
        return
    with keeper.lock:
        if not awaits_survey(model) or keeper.is_surveying:
            return
        view = as_model(model)
        if view.converted or view.stepped:
            end_surveying(model)
            return
        keeper.is_surveying = True
        try:
            own = b"" if call is None else _findings(model, view, call, training_norms)
        except Exception as error:  # The real call comes next, and names the cause if it fails too.
            own, keeper.failure = b"", f"{type(error).__name__}: {error}".partition("\n")[0]
        finally:
            keeper.is_surveying = False
        parts = peers.gather({"findings": torch.tensor(list(own), dtype=torch.uint8)})
        if found := next(filter(None, (bytes(part["findings"].tolist()) for part in parts)), None):
            keeper.structure = Structure.from_bytes(found)
            _apply(keeper.structure, model, view)
            end_surveying(model)


def _findings(model: nn.Module, view: _C.Model, call: Call, training_norms: set[nn.Module]) -> bytes:
    with DisabledScope(_C.quantizers(view)):
        flow = Dataflow(model, call)
    found = structure_of(model, flow, training_norms)
    flow.release()
    return found.to_bytes()


def _apply(structure: Structure, model: nn.Module, view: _C.Model) -> None:
    layers = {layer.name: layer for layer in view.layers()}
    # First, since it may refuse.
    for group in structure.groups:
        _C.merge_inputs([layers[name] for name in group])
    for name, norm in structure.norms.items():
        _C.fold_batch_norm(layers[name], norm, *terms_of(model.get_submodule(norm)))
    follow_folds(model, view)
    for name, (low, high) in structure.clips.items():
        layers[name].output_site.clip = (low, high)
    for name, successor in structure.successors.items():
        _C.merge_output(layers[name], layers[successor])
    for name, has_shift in structure.after_norms.items():
        layers[name].follows_gain, layers[name].follows_shift = True, has_shift
    for name in structure.read_directly:
        layers[name].is_read_directly = True
    if names := structure.read_directly:
        rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        warnings.warn(
            "the model reads the weights of these layers directly, and there they stay in float: "
            f"{', '.join(map(repr, names[:_NAMES_SHOWN]))}{rest}",
            stacklevel=4,
        )
