"""The forms that batches take, and their way through C++, which knows only tensors."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wrapq import _C

Batch = Tensor | np.ndarray | tuple[Any, ...] | list[Any] | Mapping[str, Any]
Data = Iterable[Batch] | Tensor | Mapping[str, Any]


@dataclass
class Call:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(batch: object) -> "Call":
        if isinstance(batch, Tensor | np.ndarray):
            return Call((batch if isinstance(batch, Tensor) else torch.tensor(batch),), {})
        if isinstance(batch, tuple | list):
            return Call(tuple(batch), {})
        if isinstance(batch, Mapping):
            return Call((), dict(batch))
        raise _C.Error(
            f"a batch is a tensor, a tuple of arguments or a dict of keywords, not a {type(batch).__name__}."
        )

    def run(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)


def batches_in(data: Data) -> Iterator[Batch]:
    """Each batch of `data`, which is read once. One tensor or mapping is one batch."""
    if isinstance(data, Tensor | np.ndarray | Mapping):
        return iter([data])
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise _C.Error(
            f"data is an iterable of batches, not a {type(data).__name__}. Tokenize or load it first."
        )
    return iter(data)


def calls_in(data: Data) -> Iterator[Call]:
    return map(Call.of, batches_in(data))


@contextlib.contextmanager
def evaluating(*models: object) -> Iterator[None]:
    """Evaluation mode without gradients. Each module then gets its own mode back."""
    modes = {
        part: part.training for model in models if isinstance(model, nn.Module) for part in model.modules()
    }
    try:
        for part in modes:
            part.training = False
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def tensors_in(value: object, name: str = "") -> dict[str, Tensor]:
    """The tensors in nested mappings, lists and tuples, by their dotted paths."""
    if isinstance(value, Tensor):
        return {name: value}
    found: dict[str, Tensor] = {}
    if isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            found |= tensors_in(item, f"{name}.{key}" if name else str(key))
    return found


def float_outputs(outputs: object) -> dict[str, Tensor]:
    """The floating-point tensors in a model's result, by name."""
    named = tensors_in(outputs, "" if isinstance(outputs, Mapping) else "output")
    return {name: tensor for name, tensor in named.items() if tensor.is_floating_point()}


@dataclass(frozen=True)
class _Slot:
    """Stands for the tensor at this position or keyword of a C++ batch."""

    key: int | str


def mapped(value: Any, leaf: Callable[[Any, str], Any], path: str = "") -> Any:
    """`value` with `leaf(item, dotted path)` in place of each item of its nested lists, tuples and dicts."""
    dot = f"{path}." if path else ""
    if type(value) in (tuple, list):
        return type(value)(mapped(item, leaf, f"{dot}{index}") for index, item in enumerate(value))
    if type(value) is dict:
        return {key: mapped(item, leaf, f"{dot}{key}") for key, item in value.items()}
    return leaf(value, path)


class CallPacker:
    """Turns calls into C++ batches and back. It keeps whatever in a call is not a tensor."""

    # Says which call a batch came from. The first needs none, so an export's example has no extra input.
    _INDEX = "wrapq.call"

    def __init__(self) -> None:
        self._outlines: list[Call] = []

    def __copy__(self) -> "CallPacker":
        twin = CallPacker()
        twin._outlines = list(self._outlines)
        return twin

    def pack(self, call: Call) -> _C.Batch:
        args: list[Tensor] = []
        kwargs = {self._INDEX: torch.tensor(len(self._outlines))} if self._outlines else {}

        def by_position(item: Any, _path: str) -> Any:
            if not isinstance(item, Tensor):
                return item
            args.append(item)
            return _Slot(len(args) - 1)

        def by_name(item: Any, path: str) -> Any:
            if not isinstance(item, Tensor):
                return item
            kwargs[path] = item
            return _Slot(path)

        self._outlines.append(Call(mapped(call.args, by_position), mapped(call.kwargs, by_name)))
        return _C.Batch(args, kwargs)

    def unpack(self, batch: _C.Batch) -> Call:
        return self.filled(batch.args, batch.kwargs)

    def filled(self, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> Call:
        if not self._outlines:  # The batch was made elsewhere.
            return Call(tuple(args), kwargs)

        def filled(item: Any, _path: str) -> Any:
            if not isinstance(item, _Slot):
                return item
            return args[item.key] if isinstance(item.key, int) else kwargs[item.key]

        outline = self._outlines[int(kwargs.get(self._INDEX, 0))]
        return Call(mapped(outline.args, filled), mapped(outline.kwargs, filled))
