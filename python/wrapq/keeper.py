"""Takes what C++ holds of a prepared model along when the model is copied, pickled or printed."""

import threading
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from wrapq import _C
from wrapq.shells.base import Wrapper
from wrapq.shells.binding import Binding

if TYPE_CHECKING:
    from wrapq.structure import Structure

_ON_ROOT = "_wrapq_keeper"
# Each outermost wrapper's name in the model, its binding and its path in that.
Roots = list[tuple[str, Binding, str]]


class Keeper:
    """One for a model, which all its shells hold. A copy puts the quantizers into the copied wrappers.

    It holds no module, so a model is freed as soon as it is dropped.
    """

    def __init__(self, roots: Roots, structure: "Structure | None" = None) -> None:
        self._roots = roots
        self.structure = structure
        self.lock = threading.RLock()
        self.is_surveying = False
        # Why the last survey found nothing.
        self.failure = ""

    def model(self) -> _C.Model:
        for _, binding, path in self._roots:
            binding.rebind(path)
        return _C.ModuleModel(
            [(name, binding.parts[path]) for name, binding, path in self._roots], _refuse, []
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._roots, self.structure, *_C.snapshot(self.model()))

    def table(self) -> str:
        return _C.quantizer_table(_C.quantizers(self.model()))

    def html(self) -> str:
        return _C.quantizer_table_html(_C.quantizers(self.model()))


def _refuse(_batch: _C.Batch) -> list[Tensor]:
    raise _C.Error("this view of a model holds its state, and cannot run it.")


def _restored(
    roots: Roots, structure: "Structure | None", description: str, tensors: dict[str, Tensor]
) -> Keeper:
    keeper = Keeper(roots, structure)
    _C.restore(keeper.model(), description, tensors)
    return keeper


def install_keeper(model: nn.Module, shells: dict[str, Wrapper[Any]]) -> None:
    keeper = Keeper([(name, shell._binding, shell._path) for name, shell in shells.items()])
    for shell in shells.values():
        for part in shell._shells():
            vars(part)["_keeper"] = keeper
    vars(model).update({_ON_ROOT: keeper, "extra_repr": keeper.table, "_repr_html_": keeper.html})


def keeper_of(model: nn.Module) -> Keeper | None:
    """None but for the module that `prepare` or `load` returned."""
    return vars(model).get(_ON_ROOT)
