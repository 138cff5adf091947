"""Gives samples the names, types and shapes of an ONNX model's inputs."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from wrapq import _C

Feed = dict[str, Tensor]


class GraphInput(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> torch.dtype | None:
        """None if it is no tensor, such as a sequence."""

    @property
    def shape(self) -> Sequence[int | str] | None:
        """A dynamic axis is a string. None if even the rank is unknown."""


class GraphModel(Protocol):
    @property
    def inputs(self) -> Sequence[GraphInput]: ...
    @property
    def files(self) -> Sequence[str | os.PathLike[str]]: ...


def fixed_size(wanted: GraphInput, axis: int) -> int | None:
    """None for an axis that is dynamic or not there."""
    shape = wanted.shape or ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) and size > 0 else None


def described(inputs: Iterable[GraphInput]) -> str:
    return ", ".join(f"'{wanted.name}' {_shape_text(wanted.shape)}" for wanted in inputs)


def fitted(feed: Feed, inputs: Sequence[GraphInput], source: Path) -> Feed:
    """The model's inputs, or nothing for an empty batch. A lone input takes the first tensor, whatever its name."""
    with_axes = [tensor for tensor in feed.values() if tensor.dim() > 0]
    if with_axes and not any(tensor.numel() for tensor in with_axes):
        return {}
    if len(inputs) == 1 and feed and inputs[0].name not in feed:
        feed = {inputs[0].name: next(iter(feed.values()))}
    if missing := [wanted for wanted in inputs if wanted.name not in feed]:
        raise _C.Error(
            f"'{source}' gives {list(feed)}, but the model also takes {described(missing)}. "
            "Give it .npz files that hold every input."
        )
    is_regrouped = _batch_size(inputs) is not None
    result = {}
    for wanted in inputs:
        place = f"'{source}' gives the input '{wanted.name}'"
        result[wanted.name] = _typed(_shaped(feed[wanted.name], wanted, is_regrouped, place), wanted, place)
    if is_regrouped and len(rows := {len(tensor) for tensor in result.values() if tensor.dim() > 0}) > 1:
        raise _C.Error(f"'{source}' gives its inputs different batch sizes: {sorted(rows)}.")
    return result


def in_batches(feeds: Iterable[Feed], inputs: Sequence[GraphInput]) -> Iterator[Feed]:
    """Regroups the samples for a fixed batch size. Repeats fill a short batch, since zeros would set ranges."""
    size = _batch_size(inputs)
    if size is None:
        yield from feeds
        return
    samples = (sample for feed in feeds for sample in _samples_in(feed))
    for _, alike in itertools.groupby(samples, _stacking_key):
        while group := list(itertools.islice(alike, size)):
            full = list(itertools.islice(itertools.cycle(group), size))
            yield {
                name: torch.cat([sample[name] for sample in full]) if tensor.dim() > 0 else tensor
                for name, tensor in group[0].items()
            }


def _batch_size(inputs: Sequence[GraphInput]) -> int | None:
    """The first axis, if it is fixed and the same for every input that has axes."""
    sizes = {fixed_size(wanted, 0) for wanted in inputs if wanted.shape is None or wanted.shape}
    has_samples = any(len(wanted.shape or ()) > 1 for wanted in inputs)
    return sizes.pop() if len(sizes) == 1 and has_samples else None


def _samples_in(feed: Feed) -> Iterator[Feed]:
    for row in range(max(len(tensor) for tensor in feed.values() if tensor.dim() > 0)):
        yield {name: tensor[row : row + 1] if tensor.dim() > 0 else tensor for name, tensor in feed.items()}


def _stacking_key(sample: Feed) -> list[object]:
    """A batch has one shape, and one value of each scalar."""
    return [tensor.shape if tensor.dim() > 0 else tensor.item() for tensor in sample.values()]


def _shaped(tensor: Tensor, wanted: GraphInput, is_regrouped: bool, place: str) -> Tensor:
    if wanted.shape is None:
        return tensor
    # One sample may come without its batch axis.
    result = tensor[None] if tensor.dim() == len(wanted.shape) - 1 else tensor
    axes = range(int(is_regrouped), result.dim())
    if result.dim() != len(wanted.shape) or any(
        fixed_size(wanted, i) not in (None, result.shape[i]) for i in axes
    ):
        raise _C.Error(
            f"{place} the shape {_shape_text(tensor.shape)}, and the model takes {_shape_text(wanted.shape)}."
        )
    return result


def _typed(tensor: Tensor, wanted: GraphInput, place: str) -> Tensor:
    if tensor.is_floating_point() and tensor.isnan().any():
        raise _C.Error(f"{place} a NaN, and ranges need finite values. Drop that sample.")
    result = tensor.to(wanted.dtype)
    if result.dtype == tensor.dtype:
        return result
    lost = (
        result.isinf() & ~tensor.isinf() if result.is_floating_point() else result.double() != tensor.double()
    )
    if lost.any():
        kind = str(wanted.dtype).removeprefix("torch.")
        raise _C.Error(f"{place} the value {tensor[lost][0].item():g}, which its type {kind} cannot hold.")
    return result


def _shape_text(shape: Sequence[int | str] | None) -> str:
    return "of any shape" if shape is None else f"[{', '.join(str(size) or '?' for size in shape)}]"
