"""Shells of single layers."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from wrapq import _C
from wrapq.shells.base import Native, Wrapper, enters_cpp, parameters_of, uncompiled
from wrapq.shells.binding import Binding, Parameters, Slice, Slices, Tensors

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d

_ACTIVATIONS: dict[type, str] = {nn.SiLU: "silu", nn.ReLU: "relu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}

# While set, it is called in place of every layer on this thread. The survey and the export do that.
takeover: ContextVar[Callable[["LayerShell[Any]", Tensor], Tensor] | None] = ContextVar(
    "takeover", default=None
)


def _require(shell: nn.Module, module: object, fits: bool, wanted: str) -> None:
    if not fits:
        raise _C.Error(f"{type(shell).__name__} is built around {wanted}, not a {type(module).__name__}.")
    if isinstance(module, nn.Module) and not stores_weight(module):
        raise _C.Error(
            f"{type(shell).__name__}: this {type(module).__name__} computes its weight on each call. "
            "Remove its parametrization or pruning first."
        )


def stores_weight(module: nn.Module) -> bool:
    """Whether its weight and bias are plain parameters, and not computed on each call."""
    return all(getattr(module, name, None) is module._parameters.get(name) for name in ("weight", "bias"))


def _build(
    kind: type[Native], before: tuple[Any, ...], names: str, after: tuple[Any, ...], own: Tensors
) -> Native:
    arguments: list[Any] = [*before, *(own.get(name) for name in names.split()), *after]
    return kind(*arguments)


def _build_conv(options: dict[str, Any], own: Tensors) -> _C.QuantConv:
    return _C.QuantConv(own["weight"], own.get("bias"), _C.ConvOptions(**options))


_build_linear = partial(_build, _C.QuantLinear, (), "weight bias", ())


class LayerShell(Wrapper[Native]):
    """A wrapper of one tensor to one tensor, with no others inside it."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def _inherit(self, module: nn.Module) -> None:
        """Takes the float module's settings, such as `kernel_size` or `eps`, since models read them."""
        public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
        vars(self).update({name: value for name, value in public.items() if not hasattr(type(self), name)})

    def _describe(self) -> None:
        for name in ("weight", "bias"):
            if name not in self._parameters:
                self.register_parameter(name, None)

    def borrow(self, parameters: Parameters) -> None:
        """Computes with another module's parameters from now on, whatever replaces them there."""
        self._parameters = self._binding.owners[""] = parameters

    def layer(self) -> _C.Layer:
        """For a shell that has a weight matrix."""
        return cast(_C.Layer, self.native.layer)

    def whole_weight(self) -> Tensor:
        """The parameter that the weight is all or part of."""
        owner = self._binding.owners[self._path]
        return owner.wholes()[0] if isinstance(owner, Slices) else self.weight

    @uncompiled
    def forward(self, input: Tensor) -> Tensor:
        other = takeover.get()
        return self.compute(input) if other is None else other(self, input)

    @enters_cpp
    def compute(self, input: Tensor) -> Tensor:
        native: Any = self.native
        output: Tensor = native.forward(input)
        return output


class QuantLinear(LayerShell[_C.QuantLinear], over=_C.QuantLinear):
    """A Linear layer. Converted to 8-bit integers, it runs on integer GEMM wherever that is exact."""

    def __init__(self, linear: nn.Linear) -> None:
        _require(self, linear, isinstance(linear, nn.Linear), "an nn.Linear")
        super().__init__(_build_linear, parameters_of(linear))
        self._inherit(linear)

    def _describe(self) -> None:
        super()._describe()
        self.out_features, self.in_features = self.weight.shape

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.layer().bias is not None}"


class QuantLinearPart(QuantLinear):
    """A Linear layer over parts of another module's parameters. It has none of its own."""

    def __init__(self, parameters: Parameters, weight: Slice, bias: Slice | None = None) -> None:
        has_bias = bias is not None and parameters.get(bias.parameter) is not None
        slices = Slices(parameters, {"weight": weight} | ({"bias": bias} if bias and has_bias else {}))
        self._attach_to(Binding(_build_linear, _build_linear(slices.current())), "", slices)
        self.out_features, self.in_features = slices.current()["weight"].shape


class QuantConv1D(QuantLinearPart):
    """transformers' `Conv1D`, which is a Linear layer whose weight is stored as [in, out]."""

    def __init__(self, layer: nn.Module) -> None:
        _require(self, layer, is_conv1d(layer), "transformers' Conv1D")
        parameters = dict(layer._parameters)
        super().__init__(parameters, Slice("weight", transposed=True), Slice("bias"))
        self._parameters = parameters
        self._inherit(layer)


def is_conv1d(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


class QuantEmbedding(LayerShell[_C.QuantEmbedding], over=_C.QuantEmbedding):
    """An embedding table, quantized by rows."""

    # A decoder may compute in a wider type than its table is stored in: that of the weight among these.
    typed_like: Parameters | None = None

    def __init__(self, embedding: nn.Embedding) -> None:
        _require(self, embedding, isinstance(embedding, nn.Embedding), "an nn.Embedding")
        if embedding.max_norm is not None:
            raise _C.Error("QuantEmbedding: max_norm rewrites the table as it is read. Set it to None first.")
        build = partial(_build, _C.QuantEmbedding, (), "weight", (embedding.padding_idx,))
        super().__init__(build, parameters_of(embedding))
        self._inherit(embedding)

    def _describe(self) -> None:
        self.num_embeddings, self.embedding_dim = self.weight.shape

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    @enters_cpp
    def compute(self, input: Tensor) -> Tensor:
        return self.native.forward(input, self.typed_like["weight"].dtype if self.typed_like else None)


class QuantConv(LayerShell[_C.QuantConv], over=_C.QuantConv):
    """A convolution over one to three axes, transposed or not."""

    def __init__(self, conv: Conv) -> None:
        _require(self, conv, isinstance(conv, Conv), "an nn.ConvNd or nn.ConvTransposeNd")
        options = {
            "stride": conv.stride,
            "padding": [0] * len(conv.stride) if isinstance(conv.padding, str) else conv.padding,
            "dilation": conv.dilation,
            "output_padding": conv.output_padding,
            "groups": conv.groups,
            "transposed": conv.transposed,
            "same_padding": conv.padding == "same",
            "padding_mode": conv.padding_mode,
        }
        super().__init__(partial(_build_conv, options), parameters_of(conv))
        self._inherit(conv)


class QuantLayerNorm(LayerShell[_C.QuantLayerNorm], over=_C.QuantLayerNorm):
    """Layer normalization. Its gain and output are quantized under the placement `everything`."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        _require(self, norm, isinstance(norm, nn.LayerNorm), "an nn.LayerNorm")
        build = partial(_build, _C.QuantLayerNorm, (norm.normalized_shape,), "weight bias", (norm.eps,))
        super().__init__(build, parameters_of(norm))
        self._inherit(norm)


class QuantRMSNorm(LayerShell[_C.QuantRMSNorm], over=_C.QuantRMSNorm):
    """RMS normalization over the last axis, around an `nn.RMSNorm` or transformers' Llama-style norm."""

    def __init__(self, norm: nn.Module) -> None:
        tensors = parameters_of(norm)
        epsilon = norm.eps if isinstance(norm, nn.RMSNorm) else getattr(norm, "variance_epsilon", None)
        fits = epsilon is not None and tensors.keys() == {"weight"} and tensors["weight"].dim() == 1
        _require(self, norm, fits, "an RMS norm over one axis, with a weight and an explicit epsilon")
        super().__init__(partial(_build, _C.QuantRMSNorm, (), "weight", (epsilon,)), tensors)
        self._inherit(norm)
        self.eps = epsilon


class QuantActivation(LayerShell[_C.QuantActivation], over=_C.QuantActivation):
    """An elementwise function, given as a module or by its name in transformers, such as "silu"."""

    def __init__(self, function: str | nn.Module) -> None:
        if isinstance(function, nn.GELU):
            function = "gelu" if function.approximate == "none" else "gelu_pytorch_tanh"
        name = function if isinstance(function, str) else _ACTIVATIONS.get(type(function), "")
        _require(self, function, bool(name), "a function's name, or an nn.SiLU, ReLU, GELU, Sigmoid or Tanh")
        super().__init__(partial(_build, _C.QuantActivation, (name,), "", ()), {})
        self.function = name


class QuantIdentity(LayerShell[_C.QuantIdentity], over=_C.QuantIdentity):
    """A place for a quantizer on any tensor. The role decides which placement rounds it."""

    def __init__(self, role: str = "input") -> None:
        super().__init__(partial(_build, _C.QuantIdentity, (role,), "", ()), {})
