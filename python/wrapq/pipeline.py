"""prepare, calibrate and convert."""

import copy
import os
from typing import Any, TypeVar

from torch import nn

from wrapq import _C, hub
from wrapq.batches import Data, calls_in
from wrapq.placing import place_shells
from wrapq.recipes import RecipeLike, as_recipe
from wrapq.shells.base import outermost_shells
from wrapq.shells.text_model import Progress, QuantTextModel
from wrapq.views import as_model, require_module, view_of

Module = TypeVar("Module", bound=nn.Module)


def prepare(model: nn.Module | hub.Source, recipe: RecipeLike = "w8a8") -> nn.Module:
    """A copy of `model` with the recipe's quantizers in place. It is called like `model`, and still float.

    `model` is left as it was. It may also be a Hugging Face name or folder, which gives a `QuantTextModel`.
    """
    chosen = as_recipe(recipe)
    prepared = (
        QuantTextModel.from_pretrained(model) if isinstance(model, str | os.PathLike) else _shelled(model)
    )
    _C.prepare(as_model(prepared), chosen)
    return prepared


def _shelled(model: nn.Module) -> nn.Module:
    require_module(model)
    kind = type(model).__name__
    if any(shell.native.prepared for shell in outermost_shells(model).values()):
        raise _C.Error(f"prepare: this {kind} is already prepared. Prepare the float model again instead.")
    shelled = place_shells(copy.deepcopy(model))
    if not outermost_shells(shelled):
        raise _C.Error(
            f"prepare: this {kind} has nothing to quantize. It needs a wrapper, or a plain Linear, "
            "convolution or Embedding that its owner calls."
        )
    return shelled


def calibrate(
    model: nn.Module,
    data: Data | None = None,
    *,
    sampling: _C.SamplingOptions | None = None,
    progress: Progress | None = None,
) -> None:
    """Shows `data` to the observers. Without data, a language model samples its own, as `sampling` says."""
    view = view_of(model)
    if sampling is not None and isinstance(view.model, _C.DecoderModel):
        view.model.sampling = sampling
    batches = map(view.batch_for, calls_in([] if data is None else data))
    _C.calibrate(view.model, None if data is None else lambda: next(batches, None), progress)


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
) -> nn.Module:
    """`prepare`, `calibrate` and `convert` at once."""
    prepared = prepare(model, recipe)
    if needs_data(prepared):
        calibrate(prepared, data, progress=progress)
    return convert(prepared, progress=progress)


def needs_data(model: nn.Module) -> bool:
    """Whether `calibrate` has anything to learn."""
    return _C.needs_data(as_model(model))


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
