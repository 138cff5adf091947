"""Ties a C++ wrapper to the Python parameters that it computes with."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wrapq import _C

Tensors = dict[str, Tensor]
# A module's `_parameters`, whose entries `.to()`, `load_state_dict` and others replace.
Parameters = dict[str, Any]
Build = Callable[[Tensors], Any]

_slicing = threading.Lock()


@dataclass(frozen=True)
class Slice:
    """A part of a parameter: one entry of its first axis, a run of them or all, and perhaps transposed."""

    parameter: str
    index: int | range | None = None
    transposed: bool = False

    def of(self, parameters: Parameters) -> Tensor:
        part: Tensor = parameters[self.parameter]
        if isinstance(self.index, range):
            part = part[self.index.start : self.index.stop]
        elif self.index is not None:
            part = part[self.index]
        return part.t() if self.transposed else part


class Slices:
    """Views of parameters that last as long as those do, since a new tensor is checked for changes."""

    def __init__(self, parameters: Parameters, slices: dict[str, Slice]) -> None:
        self.parameters, self.slices = parameters, slices
        self._views: Tensors = {}
        self._key: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Slices, (self.parameters, self.slices)

    def wholes(self) -> list[Tensor]:
        return [self.parameters[part.parameter] for part in self.slices.values()]

    def current(self) -> Tensors:
        """Always the same dict."""
        key = [(id(whole), whole.data_ptr(), whole.requires_grad) for whole in self.wholes()]
        if key != self._key:
            # A view made without gradients would never pass any on.
            with _slicing, torch.inference_mode(False), torch.enable_grad():
                if key != self._key:
                    self._views.update({name: part.of(self.parameters) for name, part in self.slices.items()})
                    self._key = key
        return self._views


Owner = Parameters | Slices


def _tensors_in(owner: Owner) -> Parameters:
    return owner.current() if isinstance(owner, Slices) else owner


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _parts_of(native: _C.Wrapper, path: str = "") -> Iterator[tuple[str, _C.Wrapper]]:
    yield path, native
    for name, inner in native.inner_wrappers():
        yield from _parts_of(inner, joined(path, name))


class Binding:
    """A C++ wrapper with those inside it. A copy is built anew around the copied parameters, unprepared."""

    def __init__(self, build: Build, native: _C.Wrapper) -> None:
        self.build = build
        # Both by the path within the outermost wrapper.
        self.parts = dict(_parts_of(native))
        self.owners: dict[str, Owner] = {}
        self._links: dict[str, _C.ParameterLinks] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        names = {path: [name for name, _ in part.own_parameters()] for path, part in self.parts.items()}
        return _rebuilt, (self.build, self.owners, names)

    def rebind(self, path: str = "") -> None:
        """Hands the wrappers from `path` down their current parameters."""
        if path not in self._links:
            links = _C.ParameterLinks()
            for inner, owner in self.owners.items():
                if not path or f"{inner}.".startswith(f"{path}."):
                    links.add(self.parts[inner], _tensors_in(owner))
            self._links[path] = links
        # Only a wrapper with no others inside it is over slices.
        _tensors_in(self.owners[path])
        self._links[path].rebind()


def _rebuilt(build: Build, owners: dict[str, Owner], names: dict[str, list[str]]) -> Binding:
    tensors = {joined(path, name): _tensors_in(owners[path])[name] for path in names for name in names[path]}
    binding = Binding(build, build(tensors))
    binding.owners = owners
    return binding
