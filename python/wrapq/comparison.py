"""compare."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wrapq import _C
from wrapq.batches import Call, Data, calls_in, evaluating, float_outputs
from wrapq.onnx_model import OnnxModel

Runnable = Callable[..., Any]


def compare(
    reference: Runnable | Tensor | str | os.PathLike[str],
    quantized: Runnable | Tensor | str | os.PathLike[str],
    data: Data | None = None,
    *,
    real: Tensor | None = None,
) -> _C.Comparison:
    """How far `quantized` is from `reference`: two models or ONNX files on `data`, or two tensors.

    Each float output is compared, and the first leads. A batch's `attention_mask` says what is padding. For
    tensors `real` does: a mask over their leading axes.
    """
    if isinstance(reference, Tensor) and isinstance(quantized, Tensor):
        return _C.compare(reference, quantized, data if isinstance(data, Tensor) else real)
    if isinstance(reference, str | os.PathLike):
        reference = OnnxModel(reference)
    if isinstance(quantized, str | os.PathLike):
        quantized = OnnxModel(quantized)
    if not callable(reference) or not callable(quantized) or data is None:
        raise _C.Error("compare takes two tensors, or two models and the batches to run them on.")
    comparator = _C.Comparator()
    with evaluating(reference, quantized):
        for call in calls_in(data):
            mask = _attention_mask(quantized, call)
            expected, actual = float_outputs(call.run(reference)), float_outputs(call.run(quantized))
            for name, wanted, found in _pairs(expected, actual):
                comparator.add(name, wanted, found, _real_tokens(mask, wanted))
    return comparator.result()


def _pairs(expected: dict[str, Tensor], actual: dict[str, Tensor]) -> list[tuple[str, Tensor, Tensor]]:
    """Outputs of the same name, or else in the same place. A scalar, such as a loss, does not lead."""
    names = sorted(expected, key=lambda name: expected[name].dim() == 0)
    if shared := [name for name in names if name in actual]:
        return [(name, expected[name], actual[name]) for name in shared]
    others = sorted(actual.values(), key=lambda tensor: tensor.dim() == 0)
    return [(name, expected[name], other) for name, other in zip(names, others, strict=False)]


def _attention_mask(model: Runnable, call: Call) -> object:
    names = inspect.signature(getattr(model, "forward", model)).parameters
    mask = (dict(zip(names, call.args, strict=False)) | call.kwargs).get("attention_mask")
    return torch.tensor(mask) if isinstance(mask, np.ndarray) else mask


def _real_tokens(mask: object, output: Tensor) -> Tensor | None:
    """The padding of an output that has an entry for every token."""
    if not isinstance(mask, Tensor) or output.dim() < 2:
        return None
    batch, length = output.shape[:2]
    if mask.dim() not in (2, 4) or (mask.shape[0], mask.shape[-1]) != (batch, length):
        return None
    return _C.real_tokens(mask, 0, length)
