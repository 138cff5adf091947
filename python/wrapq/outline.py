"""Writes a module's forward with `torch.onnx.export`, with one node in place of each layer for C++ to fill in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wrapq import _C
from wrapq.batches import Call, CallPacker, evaluating, tensors_in
from wrapq.shells.layers import (
    LayerShell,
    QuantActivation,
    QuantConv,
    QuantEmbedding,
    QuantLayerNorm,
    QuantLinear,
    QuantRMSNorm,
    takeover,
)

# For each input, the names of its dynamic axes by their numbers, or only the numbers.
DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]

_OPSET = 21
_BATCH = "batch_size"


class _Flattened(nn.Module):
    """Takes the tensors of one call in a row, and gives those of its result in a row."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        self._packer = CallPacker()
        batch = self._packer.pack(call)
        self._positional = len(batch.args)
        names = ["input"] if self._positional == 1 else [f"input_{i}" for i in range(self._positional)]
        # In the caller's order, which C++ does not keep.
        keywords = {name: batch.kwargs[name] for name in tensors_in(call.kwargs) if name in batch.kwargs}
        self.example = dict(zip(names, batch.args, strict=True)) | keywords

    def named_outputs(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        keywords = dict(list(zip(self.example, inputs, strict=True))[self._positional :])
        return tensors_in(self._packer.filled(inputs[: self._positional], keywords).run(self.model))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(inputs).values())


def write_outline(model: nn.Module, call: Call, dynamic_axes: DynamicAxes | None, path: Path) -> None:
    """Without `dynamic_axes` the batch is dynamic, if the model allows that."""
    flat = _Flattened(model, call)
    if not flat.example:
        raise _C.Error("export_onnx: the example holds no tensor. Pass the arguments of one call.")
    with torch.inference_mode(False), evaluating(flat):
        outputs = _output_names(
            list(flat.named_outputs([x.clone() for x in flat.example.values()])), flat.example
        )
        if dynamic_axes is not None:
            program = _export(flat, outputs, _checked(dynamic_axes, flat.example), required=True)
        else:
            try:
                program = _export(flat, outputs, _batch_axes(flat.example), required=False)
            except _C.Error:
                program = _export(flat, outputs, {}, required=False)
    program.save(path)


def _output_names(paths: list[str], inputs: Mapping[str, Tensor]) -> list[str]:
    if not paths:
        raise _C.Error("export_onnx: the model returned no tensor, so there is nothing to export.")
    if len(paths) == 1 and (not paths[0] or paths[0][0].isdigit()):
        return ["output"]
    return [f"output_{path}" if path[0].isdigit() or path in inputs else path for path in paths]


def _batch_axes(example: dict[str, Tensor]) -> dict[str, dict[int, str]]:
    """The first axis, wherever it is as long as the first input's."""
    sizes = {name: x.size(0) for name, x in example.items() if x.dim() > 0}
    return {name: {0: _BATCH} for name, size in sizes.items() if size == next(iter(sizes.values()))}


def _checked(wanted: DynamicAxes, example: dict[str, Tensor]) -> dict[str, dict[int, str]]:
    axes: dict[str, dict[int, str]] = {}
    for name, given in wanted.items():
        if name not in example:
            raise _C.Error(f"export_onnx: dynamic_axes names '{name}', and the inputs are {list(example)}.")
        rank = example[name].dim()
        if any(not isinstance(axis, int) or not -rank <= axis < rank for axis in given):
            raise _C.Error(
                f"export_onnx: '{name}' has {rank} axes, so dynamic_axes cannot name {list(given)}."
            )
        labels = given if isinstance(given, Mapping) else {axis: f"{name}_{axis % rank}" for axis in given}
        axes[name] = {axis % rank: label for axis, label in labels.items()}
    return axes


def _stretched(x: Tensor, axes: Mapping[int, str]) -> Tensor:
    """A copy, which is twice as long on each dynamic axis of one entry: code often treats that size apart."""
    return x.detach().repeat([2 if axis in axes and size == 1 else 1 for axis, size in enumerate(x.shape)])


def _export(flat: _Flattened, outputs: list[str], axes: dict[str, dict[int, str]], required: bool) -> Any:
    inputs = tuple(_stretched(x, axes.get(name, {})) for name, x in flat.example.items())
    shapes = tuple(dict.fromkeys(axes.get(name, {}), torch.export.Dim.AUTO) for name in flat.example)
    token = takeover.set(_placeholder)
    try:
        program: Any = torch.onnx.export(
            flat,
            inputs,
            dynamo=True,
            opset_version=_OPSET,
            input_names=list(flat.example),
            output_names=outputs,
            dynamic_shapes=(shapes,) if axes else None,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise _C.Error(f"export_onnx: torch.onnx.export cannot export this model: {reason}") from error
    finally:
        takeover.reset(token)
    _name_axes(program, axes, None if required else flat.example)
    return program


def _name_axes(program: Any, axes: dict[str, dict[int, str]], fallback: dict[str, Tensor] | None) -> None:
    """An axis that the model fixes is an error, unless it has its size in `fallback`."""
    # The exporter keeps a symbol even for an axis that it has found to have one size.
    ranges = program.exported_program.range_constraints.items()
    fixed = {str(symbol): int(span.lower) for symbol, span in ranges if span.lower == span.upper}
    labels = {}
    for value in program.model.graph.inputs:
        for axis, label in axes.get(value.name, {}).items():
            dim = value.shape[axis]
            size = dim if isinstance(dim, int) else fixed.get(dim.value)
            if size is None:
                labels[dim.value] = label
            elif fallback is not None and fallback[value.name].size(axis) == size:
                value.shape = type(value.shape)([*value.shape[:axis], size, *value.shape[axis + 1 :]])
            else:
                raise _C.Error(
                    f"export_onnx: the model fixes axis {axis} of '{value.name}' at {size}, so it cannot be dynamic."
                )
    program.rename_axes(labels)


def _node(
    op: str, name: str, x: Tensor, shape: Sequence[Any], dtype: torch.dtype, **attributes: Any
) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"wrapq::{op}", (x,), {"name": name, **attributes}, dtype=dtype, shape=shape, version=1
    )


def _through_site(shell: LayerShell[Any], site: str, x: Tensor) -> Tensor:
    return _node("Site", shell.native.site_name(site), x, x.shape, x.dtype)


def _placeholder(shell: LayerShell[Any], x: Tensor) -> Tensor:
    if isinstance(shell, QuantLinear):
        torch._check(x.shape[-1] == shell.in_features)
        return _node("Layer", shell.layer().name, x, [*x.shape[:-1], shell.out_features], x.dtype)
    if isinstance(shell, QuantEmbedding):
        return _node("Layer", shell.layer().name, x, [*x.shape, shell.embedding_dim], shell.weight.dtype)
    if isinstance(shell, QuantConv):
        return _convolution(shell, x)
    settings = vars(shell)
    if isinstance(shell, QuantLayerNorm):
        gain = None if shell.weight is None else _through_site(shell, "weight_quantizer", shell.weight)
        x = F.layer_norm(x, settings["normalized_shape"], gain, shell.bias, settings["eps"])
    elif isinstance(shell, QuantRMSNorm):
        x = F.rms_norm(x, shell.weight.shape, eps=shell.eps) * _through_site(
            shell, "weight_quantizer", shell.weight
        )
    elif isinstance(shell, QuantActivation):
        x = _activated(shell.function, x)
    return _through_site(shell, "output_quantizer", x)


def _activated(function: str, x: Tensor) -> Tensor:
    if function.startswith("gelu"):
        return F.gelu(x, approximate="none" if function == "gelu" else "tanh")
    result: Tensor = getattr(F, "silu" if function == "swish" else function)(x)
    return result


def _convolution(shell: QuantConv, x: Tensor) -> Tensor:
    if x.dim() + 1 == shell.weight.dim():
        return _convolution(shell, x.unsqueeze(0)).squeeze(0)
    own = shell.native.options
    if padding := shell.native.outer_padding:
        x = F.pad(x, padding, "constant" if own.padding_mode == "zeros" else own.padding_mode)
    # Only its shape is used, so it does not stay in the graph.
    shape = torch.convolution(
        x,
        shell.weight,
        None,
        own.stride,
        own.padding,
        own.dilation,
        own.transposed,
        own.output_padding,
        own.groups,
    ).shape
    return _node("Layer", shell.layer().name, x, shape, x.dtype, output_padding=own.output_padding)
