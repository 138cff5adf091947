"""An ONNX file as a module."""

import copy
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wrapq import _C
from wrapq.batches import Call
from wrapq.runtime import OnnxRuntime, Runtime


class OnnxModel(nn.Module):
    """Runs an ONNX file in `runtime`, by default ONNX Runtime's CPU provider.

    It is called with the file's inputs, by name or in order, and returns a dict of tensors.
    """

    def __init__(self, path: str | os.PathLike[str], runtime: Runtime | None = None) -> None:
        super().__init__()
        self.native = _C.OnnxModel(path, (runtime or OnnxRuntime()).open)

    @property
    def files(self) -> list[Path]:
        """The model's file, and then those of its external data."""
        return self.native.files

    @property
    def inputs(self) -> "list[_C.OnnxValue]":
        return self.native.inputs

    @property
    def outputs(self) -> "list[_C.OnnxValue]":
        return self.native.outputs

    def nodes(self) -> "list[_C.OnnxNode]":
        """Each node of a prepared model that has a weight or a quantizer."""
        return self.native.nodes()

    def forward(self, /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return dict(self.native.forward(self.batch_for(Call(args, kwargs))))

    def batch_for(self, call: Call) -> _C.Batch:
        """The values that the file has inputs for, as tensors."""
        names = [value.name for value in self.inputs]
        # With none in common, the error should list the keys that there are.
        known = {name: call.kwargs[name] for name in names if name in call.kwargs} or call.kwargs
        args = [_as_tensor(value, str(index)) for index, value in enumerate(call.args)]
        return _C.Batch(args, {name: _as_tensor(value, name) for name, value in known.items()})

    def float_copy(self) -> "OnnxModel":
        """The file as it was read. It shares the weights, which nothing changes."""
        twin = OnnxModel.__new__(OnnxModel)
        nn.Module.__init__(twin)
        twin.native = self.native.float_copy()
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "OnnxModel":
        twin = memo[id(self)] = self.float_copy()
        vars(twin).update(
            copy.deepcopy({name: value for name, value in vars(self).items() if name != "native"}, memo)
        )
        if self.native.recipe is not None:
            _C.restore(twin.native, *copy.deepcopy(_C.snapshot(self.native)))
        return twin

    def extra_repr(self) -> str:
        table = "" if self.native.recipe is None else "\n" + _C.quantizer_table(_C.quantizers(self.native))
        return f"{self.files[0]}{table}"

    def _repr_html_(self) -> str | None:
        return None if self.native.recipe is None else _C.quantizer_table_html(_C.quantizers(self.native))


def quantized_nodes(path: str | os.PathLike[str]) -> "list[_C.QuantizedNode]":
    """The nodes of any tool's ONNX file that read a dequantized tensor, with the types of their codes."""
    return _C.quantized_nodes(path)


def names_onnx_file(source: str | os.PathLike[str]) -> bool:
    """Anything else is a Hugging Face name or folder."""
    path = Path(source)
    return path.is_file() or (path.suffix.lower() == ".onnx" and not path.is_dir())


def _as_tensor(value: object, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError):
        raise _C.Error(f"the input '{name}' is a {type(value).__name__}, and no array of numbers.") from None
