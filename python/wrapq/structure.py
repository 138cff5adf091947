"""What one call shows of a module's structure, which a file or a C++ model states outright."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from wrapq import _C
from wrapq.dataflow import Dataflow, Use, Value
from wrapq.shells.base import outermost_shells
from wrapq.shells.layers import LayerShell

_MAXIMA = {f"max_pool{axes}d" for axes in (1, 2, 3)}
_AVERAGES = {f"{kind}avg_pool{axes}d" for kind in ("", "adaptive_") for axes in (1, 2, 3)}
# A positive factor on a channel passes through these.
_HOMOGENEOUS = {"relu", "leaky_relu", *_MAXIMA, *_AVERAGES}
_SUMS = {"add", "iadd"}


@dataclass
class Structure:
    """All by the names of layers, so that it can go to other processes."""

    # Layers that read one tensor.
    groups: list[list[str]] = field(default_factory=list)
    # The batch norm that alone reads a layer's output.
    norms: dict[str, str] = field(default_factory=dict)
    # The bounds that a convolution's output is clipped to next, and the convolution that reads the result.
    clips: dict[str, list[float]] = field(default_factory=dict)
    successors: dict[str, str] = field(default_factory=dict)
    # Layers whose input comes from a norm that nothing else reads, and whether that has a shift.
    after_norms: dict[str, bool] = field(default_factory=dict)
    # The writers and the readers of each set of channels that can be scaled together.
    spaces: list[list[list[str]]] = field(default_factory=list)
    read_directly: list[str] = field(default_factory=list)

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def from_bytes(data: bytes) -> "Structure":
        return Structure(**json.loads(data))


def structure_of(model: nn.Module, flow: Dataflow, training_norms: set[nn.Module]) -> Structure:
    """`training_norms` are those that are about to use a batch's own statistics, and so cannot be folded."""
    return _Finder(model, flow, training_norms).found


def _layer_of(use: Use | None) -> _C.Layer | None:
    shell: Any = use.module if use is not None and use.op == "layer" else None
    return None if shell is None else shell.native.layer


def _sole_reader(value: Value | None) -> Use | None:
    return value.readers[0] if value is not None and len(value.readers) == 1 else None


def _clip_of(use: Use | None) -> list[float] | None:
    if use is None or len(use.inputs) != 1:
        return None
    if use.op == "hardtanh" and len(use.numbers) == 2 and use.numbers[0] <= 0 <= use.numbers[1]:
        return use.numbers
    return {"relu": [0.0, math.inf], "relu6": [0.0, 6.0]}.get(use.op)


class _Finder:
    def __init__(self, model: nn.Module, flow: Dataflow, training_norms: set[nn.Module]) -> None:
        self.found = Structure()
        self._names = {module: name for name, module in model.named_modules()}
        self._calls: dict[nn.Module, list[Use]] = {}
        for use in flow.uses:
            if use.module is not None:
                self._calls.setdefault(use.module, []).append(use)
        self._layers: dict[Any, _C.Layer] = {
            shell: shell.native.layer
            for shell in outermost_shells(model).values()
            if isinstance(shell, LayerShell) and shell.native.layer is not None
        }
        self.found.read_directly = [
            layer.name
            for shell, layer in self._layers.items()
            if layer.weight_site.quantizer and flow.readers_of(shell.whole_weight())
        ]
        called = {shell: layer for shell, layer in self._layers.items() if shell in self._calls}
        self._folded: set[nn.Module | None] = set()
        for shell, layer in called.items():
            self._find_norm(layer, self._calls[shell], training_norms)
        self._find_groups(called)
        walked: set[Value] = set()
        for shell, layer in called.items():
            if self._is_lone_convolution(self._calls[shell][0]):
                self._follow_output(layer, self._calls[shell][0])
                self._find_space(self._calls[shell][0], walked)

    def _is_lone_convolution(self, use: Use | None) -> bool:
        """Whether it is the only call of a convolution, on a batch."""
        layer = _layer_of(use)
        if use is None or use.module is None or layer is None or layer.kind != "convolution":
            return False
        return len(self._calls[use.module]) == 1 and len(use.inputs[0].shape) == layer.weight.dim()

    def _find_norm(self, layer: _C.Layer, calls: list[Use], training_norms: set[nn.Module]) -> None:
        readers = [_sole_reader(call.output) for call in calls]
        norm = readers[0].module if readers[0] is not None and readers[0].op == "batch_norm" else None
        if norm is None or norm in training_norms or self._calls[norm] != readers:
            return
        outputs = layer.weight.size(1 if layer.kind == "transposed_convolution" else 0)
        # Otherwise the norm's axis is not that of the layer's channels.
        shapes = [call.output.shape for call in calls if call.output is not None]
        fits = all(len(shape) == layer.weight.dim() and shape[1] == outputs for shape in shapes)
        if fits and layer.kind != "embedding" and layer.weight_site.quantizer and not layer.is_transformed:
            self.found.norms[layer.name] = self._names[norm]
            self._folded.add(norm)

    def _find_groups(self, called: dict[Any, _C.Layer]) -> None:
        groups: dict[object, list[Any]] = {}
        for shell, layer in called.items():
            if layer.kind != "embedding":
                inputs = frozenset(call.inputs[0] for call in self._calls[shell])
                groups.setdefault((inputs, layer.weight.dim()), []).append(shell)
        for shells in groups.values():
            names = [called[shell].name for shell in shells]
            if len(shells) > 1:
                self.found.groups.append(names)
            calls = [call for shell in shells for call in self._calls[shell]]
            inputs = frozenset(call.inputs[0] for call in calls)
            shifts = {_has_shift(value) if set(value.readers) <= set(calls) else None for value in inputs}
            if None not in shifts and called[shells[0]].kind == "linear":
                self.found.after_norms |= dict.fromkeys(names, False not in shifts)

    def _follow_output(self, layer: _C.Layer, call: Use) -> None:
        value = call.output
        if (norm := _sole_reader(value)) is not None and norm.module in self._folded:
            value = norm.output
        if (clip := _sole_reader(value)) is not None and (bounds := _clip_of(clip)):
            self.found.clips[layer.name], value = bounds, clip.output
        if (pool := _sole_reader(value)) is not None and pool.op in _MAXIMA:
            value = pool.output
        for reader in value.readers if value is not None else ():
            if (
                self._is_lone_convolution(reader)
                and (other := _layer_of(reader))
                and other.input_site.quantizer
            ):
                self.found.successors.setdefault(layer.name, other.name)

    def _passed_through(self, use: Use | None) -> list[Value] | None:
        """The values that share their channels' factors through `use`, if they all do."""
        if use is None or use.output is None:
            return None
        if use.module in self._folded:
            return [use.inputs[0], use.output]
        is_sum = use.op in _SUMS and len(use.inputs) == 2
        return (
            [*use.inputs, use.output] if is_sum or (use.op in _HOMOGENEOUS and len(use.inputs) == 1) else None
        )

    def _find_space(self, start: Use, walked: set[Value]) -> None:
        if start.output is None or start.output in walked:
            return
        values, is_closed = [start.output], True
        ends: tuple[list[Any], list[Any]] = ([], [])
        for value in values:
            is_closed &= value.shape[1:2] == values[0].shape[1:2] and len(value.shape) == len(values[0].shape)
            for side, use in [(0, value.maker), *((1, reader) for reader in value.readers)]:
                if use is not None and self._is_lone_convolution(use):
                    ends[side].append(use.module)
                elif (joined := self._passed_through(use)) is not None:
                    values += [other for other in dict.fromkeys(joined) if other not in values]
                else:
                    is_closed = False
        walked.update(values)
        weights = [shell.whole_weight() for shell in self._layers]
        is_tied = any(sum(shell.weight is other for other in weights) > 1 for side in ends for shell in side)
        if is_closed and ends[1] and not is_tied:
            self.found.spaces.append([[self._layers[shell].name for shell in side] for side in ends])


def _has_shift(value: Value) -> bool | None:
    """Whether the norm that makes `value` has a shift after its gain. None if no norm with a gain does."""
    if value.maker is None or value.maker.op not in ("layer_norm", "rms_norm", "mul"):
        return None
    vectors = [
        other for other in value.maker.inputs if other.is_parameter and other.shape == value.shape[-1:]
    ]
    return len(vectors) == 2 if vectors and len(value.maker.inputs) == len(vectors) + 1 else None
