"""prepare, calibrate and convert."""

import os
import warnings
from itertools import chain, islice
from typing import TypeVar

import torch
from torch import nn

from wrapq import _C, hub, verdicts
from wrapq.batches import Call, Data, batches_in
from wrapq.distributed import current_peers
from wrapq.keeper import install_keeper
from wrapq.onnx_model import OnnxModel
from wrapq.placing import module_classes, require_module, shelled_copy
from wrapq.recipes import RecipeLike, as_recipe
from wrapq.scopes import Quantizers
from wrapq.shells.base import Wrapper, outermost_shells
from wrapq.shells.text_model import Progress
from wrapq.state_dicts import install_state_hooks
from wrapq.survey import awaits_survey, end_surveying, report_failed_survey, survey, survey_on_first_call
from wrapq.views import as_model, calibration_view, remember_calibration, transformers_decoder

Module = TypeVar("Module", bound=nn.Module)

# Of data that calibration does not need.
BATCHES_FOR_VERDICT = 4


def prepare(model: nn.Module | hub.Source, recipe: RecipeLike = "w8a8") -> nn.Module:
    """A copy of `model` with the recipe's quantizers in place. It is called like `model`, and still float.

    `model` is left as it was. It may also be the path of an ONNX file, which gives an `OnnxModel`, or a
    Hugging Face name or folder, which gives a `QuantTextModel`.
    """
    chosen = as_recipe(recipe)
    with torch.inference_mode(False):  # A later backward pass would refuse inference tensors.
        prepared = shelled_copy(model, "prepare")
    view = as_model(prepared)
    _C.prepare(view, chosen, module_classes(model, prepared))
    equip(prepared)
    if isinstance(view, _C.ModuleModel) and not isinstance(prepared, Wrapper):
        survey_on_first_call(prepared)
    return prepared


def equip(model: nn.Module) -> None:
    """Makes the quantizers of a newly prepared model follow it into copies, pickles and its `state_dict`."""
    install_state_hooks(model)
    if not isinstance(model, OnnxModel):
        decoder = transformers_decoder(model)
        install_keeper(model, outermost_shells(model) if decoder is None else {"": decoder})


def _surveyed(model: nn.Module, data: Data | None, peers: _C.Peers) -> Data | None:
    """Shows the model the first batch, if it has seen none. Returns all of `data`, which is read only once."""
    if data is None or not awaits_survey(model):
        return data
    batches = batches_in(data)
    first = list(islice(batches, 1))
    survey(model, Call.of(first[0]) if first else None, peers, set())
    return chain(first, batches)


def calibrate(
    model: nn.Module,
    data: Data | None = None,
    *,
    sampling: _C.SamplingOptions | None = None,
    progress: Progress | None = None,
    resume: str | os.PathLike[str] | None = None,
    device: torch.device | str | int | None = None,
    peers: _C.Peers | None = None,
) -> None:
    """Runs the recipe's steps, the first time, and shows `data` to the observers.

    Without data, a language model samples its own, as `sampling` says. The steps keep each finished group in
    the folder `resume`, and the same job goes on from there. A text model's steps compute on `device`: by
    default a GPU if there is one. `peers` share the work: by default all ranks of torch.distributed.
    """
    require_module(model)
    peers = current_peers() if peers is None else peers
    data = _surveyed(model, data, peers)
    view = calibration_view(model)
    if sampling is not None and isinstance(view.model, _C.DecoderModel):
        view.model.sampling = sampling
    _C.calibrate(view.model, view.source_of(data), progress, resume, peers, _usable_device(device))
    remember_calibration(model, view)


def _usable_device(device: torch.device | str | int | None) -> torch.device | None:
    try:
        return None if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:  # Torch raises all of these.
        reason = str(error).partition("\n")[0]
        raise _C.Error(f"calibrate: cannot compute on the device '{device}': {reason}") from None


def convert(model: Module, *, progress: Progress | None = None) -> Module:
    """Freezes the scales and rounds the weights, in place. Returns `model`."""
    _C.convert(as_model(model), progress)
    report_failed_survey(model)
    end_surveying(model)
    return model


def quantize(
    model: nn.Module | hub.Source,
    recipe: RecipeLike = "w8a8",
    data: Data | None = None,
    *,
    progress: Progress | None = None,
    resume: str | os.PathLike[str] | None = None,
    device: torch.device | str | int | None = None,
    peers: _C.Peers | None = None,
    verdict: bool = False,
) -> nn.Module:
    """`prepare`, `calibrate` and `convert` at once.

    With `verdict` it measures the result, prints that, keeps it as the result's `.verdict`, and warns of damage.
    """
    prepared = prepare(model, recipe)
    unused = None
    if needs_data(prepared) or (data is not None and has_optional_steps(prepared)):
        calibrate(prepared, data, progress=progress, resume=resume, device=device, peers=peers)
    elif (data := _surveyed(prepared, data, _C.Peers())) is not None and verdict:
        unused = islice(batches_in(data), BATCHES_FOR_VERDICT)
    convert(prepared, progress=progress)
    if verdict:
        vars(prepared)["verdict"] = result = verdicts.verdict(prepared, unused, progress=progress)
        print(result)
        if result.grade == "damaged":
            warnings.warn(result.headline, stacklevel=2)
    return prepared


def needs_data(model: nn.Module) -> bool:
    """Whether `calibrate` has anything to learn."""
    return _C.needs_data(as_model(model))


def has_optional_steps(model: nn.Module) -> bool:
    """Whether `calibrate` can make use of data that it does not need."""
    recipe = as_model(model).recipe
    return recipe is not None and recipe.optional_steps and bool(recipe.steps)


def quantizers(model: nn.Module) -> Quantizers:
    """The model's quantizers by name, in the order of its modules."""
    return Quantizers(_C.quantizers(as_model(model)))
