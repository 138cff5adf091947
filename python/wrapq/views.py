"""Shows a Python module to the C++ algorithms as a `Model`."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from wrapq import _C
from wrapq.batches import Call, CallPacker, Data, calls_in, evaluating, float_outputs
from wrapq.keeper import keeper_of
from wrapq.onnx_model import OnnxModel
from wrapq.placing import bare_layers, require_module
from wrapq.shells.base import outermost_shells
from wrapq.shells.text_model import QuantTextModel, text_tensors
from wrapq.shells.transformers_decoder import TransformersDecoder


@dataclass
class View:
    """A `Model`, and how a call of the Python module becomes one of its batches."""

    model: _C.Model
    batch_for: Callable[[Call], _C.Batch]
    packer: CallPacker

    def source_of(self, data: Data | None) -> Callable[[], _C.Batch | None] | None:
        """`data` as C++ reads it."""
        if data is None:
            return None
        batches = map(self.batch_for, calls_in(data))
        return lambda: next(batches, None)


# C++ keeps some calibration batches for the verdict, and only their packer can make calls of them again.
_calibration_packers: WeakKeyDictionary[nn.Module, CallPacker] = WeakKeyDictionary()


_running_for_cpp = ContextVar("running_for_cpp", default=False)


def is_running_for_cpp() -> bool:
    """Whether an algorithm has called the model, and so holds on to its quantizers."""
    return _running_for_cpp.get()


def view_of(module: nn.Module, packer: CallPacker | None = None) -> View:
    """A view holds no state of the quantizers', so each function makes its own."""
    require_module(module)
    if isinstance(module, OnnxModel):
        return View(module.native, module.batch_for, CallPacker())
    shells = outermost_shells(module)
    if not shells:
        raise _C.Error(
            f"this {type(module).__name__} holds no wrapper. Use the model that wrapq.prepare returns: "
            "the one that it is given stays as it was."
        )
    for shell in shells.values():
        shell.rebind()
    packer = packer or CallPacker()
    if decoder := transformers_decoder(module):
        return View(_C.DecoderModel(decoder.native), partial(_decoder_batch, decoder, module), packer)
    if isinstance(module, QuantTextModel):
        return View(_C.DecoderModel(module.native), _text_batch, packer)
    roots = [(name, shell.native) for name, shell in shells.items()]
    model = _C.ModuleModel(roots, partial(_run, module, packer), bare_layers(module))
    keeper = keeper_of(module)
    if keeper is not None and keeper.structure is not None and not model.stepped:
        layers = {layer.name: layer for layer in model.layers()}
        for writers, readers in keeper.structure.spaces:
            model.add_channel_space([layers[name] for name in writers], [layers[name] for name in readers])
    return View(model, packer.pack, packer)


def calibration_view(module: nn.Module) -> View:
    """A view that can also run the batches of the calibrations remembered so far."""
    require_module(module)
    return view_of(module, copy.copy(_calibration_packers.get(module)))


def remember_calibration(module: nn.Module, view: View) -> None:
    _calibration_packers[module] = view.packer


def as_model(module: nn.Module) -> _C.Model:
    """A module that holds wrappers as algorithms see it: its sites, its layers and its recipe."""
    return view_of(module).model


def transformers_decoder(module: nn.Module) -> TransformersDecoder | None:
    """The shell that stands in for the decoder, if `module` is a prepared transformers model."""
    return next((part for part in module.modules() if isinstance(part, TransformersDecoder)), None)


def _decoder_batch(decoder: TransformersDecoder, model: nn.Module, call: Call) -> _C.Batch:
    with evaluating(model):
        return decoder.inputs_for(model, call)


def _text_batch(call: Call) -> _C.Batch:
    names = ("input_ids", "attention_mask", "position_ids")
    if len(call.args) > len(names):
        raise _C.Error(
            f"a text model's batch holds at most {', '.join(names)}, not {len(call.args)} values. "
            "Give token ids as a tensor of [batch, length]."
        )
    return _C.Batch([], text_tensors(dict(zip(names, call.args, strict=False)) | call.kwargs))


def _run(module: nn.Module, packer: CallPacker, batch: _C.Batch) -> list[Tensor]:
    token = _running_for_cpp.set(True)
    try:
        with evaluating(module):
            return list(float_outputs(packer.unpack(batch).run(module)).values())
    finally:
        _running_for_cpp.reset(token)
