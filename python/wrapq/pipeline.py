"""prepare, calibrate and convert."""

import os
import warnings
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import nn

from wrapq import _C, hub, verdicts
from wrapq.batches import Data, batches_in
from wrapq.distributed import current_peers
from wrapq.placing import shelled_copy
from wrapq.recipes import RecipeLike, as_recipe
from wrapq.shells.text_model import Progress
from wrapq.views import as_model, calibration_view, remember_calibration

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
    _C.prepare(as_model(prepared), chosen)
    return prepared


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
    view = calibration_view(model)
    if sampling is not None and isinstance(view.model, _C.DecoderModel):
        view.model.sampling = sampling
    peers = current_peers() if peers is None else peers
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
    elif verdict and data is not None:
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


class Quantizers(dict[str, _C.Quantizer]):
    """Lists each quantizer once, and also answers to the other names of a shared one."""

    def __init__(self, listed: list[_C.Quantizer]) -> None:
        super().__init__((quantizer.name, quantizer) for quantizer in listed)
        self._aliases = {alias: quantizer for quantizer in listed for alias in quantizer.aliases}

    def __missing__(self, name: str) -> _C.Quantizer:
        return self._aliases[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._aliases

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self._aliases.get(name, default))


def quantizers(model: nn.Module) -> Quantizers:
    """The model's quantizers by name, in the order of its modules."""
    return Quantizers(_C.quantizers(as_model(model)))


class DisabledScope:
    """Switches quantizers off inside a `with` block, where a model then gives its float outputs."""

    def __init__(self, quantizers: Mapping[str, _C.Quantizer] | Iterable[_C.Quantizer]) -> None:
        self._given = list(quantizers.values() if isinstance(quantizers, Mapping) else quantizers)

    def __enter__(self) -> None:
        self._disabled = [quantizer for quantizer in self._given if quantizer.enabled]
        for quantizer in self._disabled:
            quantizer.enabled = False

    def __exit__(self, *_error: object) -> None:
        for quantizer in self._disabled:
            quantizer.enabled = True
