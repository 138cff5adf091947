"""Shells of single layers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from wrapq import _C
from wrapq.shells.base import Native, Wrapper, enters_cpp, parameters_of

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d

_ACTIVATIONS: dict[type, str] = {nn.SiLU: "silu", nn.ReLU: "relu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}


def _require(shell: nn.Module, module: object, fits: bool, wanted: str) -> None:
    if not fits:
        raise _C.Error(f"{type(shell).__name__} is built around {wanted}, not a {type(module).__name__}.")
    if isinstance(module, nn.Module) and getattr(module, "weight", None) is not module._parameters.get(
        "weight"
    ):
        raise _C.Error(
            f"{type(shell).__name__}: this {type(module).__name__} computes its weight on each call. "
            "Remove its parametrization or pruning first."
        )


class _LayerShell(Wrapper[Native]):
    weight: nn.Parameter
    bias: nn.Parameter | None

    def _inherit(self, module: nn.Module) -> None:
        """Takes the float module's settings, such as `kernel_size` or `eps`, since models read them."""
        vars(self).update({name: value for name, value in vars(module).items() if not name.startswith("_")})

    def _describe(self) -> None:
        for name in ("weight", "bias"):
            if name not in self._parameters:
                self.register_parameter(name, None)


class QuantLinear(_LayerShell[_C.QuantLinear], over=_C.QuantLinear):
    """A Linear layer. Converted to 8-bit integers, it runs on integer GEMM wherever that is exact."""

    def __init__(self, linear: nn.Linear) -> None:
        _require(self, linear, isinstance(linear, nn.Linear), "an nn.Linear")
        super().__init__(lambda own: _C.QuantLinear(own["weight"], own.get("bias")), parameters_of(linear))
        self._inherit(linear)

    def _describe(self) -> None:
        super()._describe()
        self.out_features, self.in_features = self.weight.shape

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"

    @enters_cpp
    def forward(self, input: Tensor) -> Tensor:
        return self.native.forward(input)


class QuantEmbedding(_LayerShell[_C.QuantEmbedding], over=_C.QuantEmbedding):
    """An embedding table, quantized by rows."""

    def __init__(self, embedding: nn.Embedding) -> None:
        _require(self, embedding, isinstance(embedding, nn.Embedding), "an nn.Embedding")
        if embedding.max_norm is not None:
            raise _C.Error("QuantEmbedding: max_norm rewrites the table as it is read. Set it to None first.")
        padding = embedding.padding_idx
        super().__init__(lambda own: _C.QuantEmbedding(own["weight"], padding), parameters_of(embedding))
        self._inherit(embedding)

    def _describe(self) -> None:
        self.num_embeddings, self.embedding_dim = self.weight.shape
        # A decoder may compute in a wider type than its table is stored in.
        self.result_type: Callable[[], torch.dtype | None] = lambda: None

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    @enters_cpp
    def forward(self, input: Tensor) -> Tensor:
        return self.native.forward(input, self.result_type())


class QuantConv(_LayerShell[_C.QuantConv], over=_C.QuantConv):
    """A convolution over one to three axes, transposed or not."""

    def __init__(self, conv: Conv) -> None:
        _require(self, conv, isinstance(conv, Conv), "an nn.ConvNd or nn.ConvTransposeNd")
        options = _C.ConvOptions(
            stride=conv.stride,
            padding=[0] * len(conv.stride) if isinstance(conv.padding, str) else conv.padding,
            dilation=conv.dilation,
            output_padding=conv.output_padding,
            groups=conv.groups,
            transposed=conv.transposed,
            same_padding=conv.padding == "same",
            padding_mode=conv.padding_mode,
        )
        super().__init__(
            lambda own: _C.QuantConv(own["weight"], own.get("bias"), options), parameters_of(conv)
        )
        self._inherit(conv)

    @enters_cpp
    def forward(self, input: Tensor) -> Tensor:
        return self.native.forward(input)


class QuantLayerNorm(_LayerShell[_C.QuantLayerNorm], over=_C.QuantLayerNorm):
    """Layer normalization. Its gain and output are quantized under the placement `everything`."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        _require(self, norm, isinstance(norm, nn.LayerNorm), "an nn.LayerNorm")
        shape, epsilon = norm.normalized_shape, norm.eps
        super().__init__(
            lambda own: _C.QuantLayerNorm(shape, own.get("weight"), own.get("bias"), epsilon),
            parameters_of(norm),
        )
        self._inherit(norm)

    @enters_cpp
    def forward(self, input: Tensor) -> Tensor:
        return self.native.forward(input)


class QuantRMSNorm(_LayerShell[_C.QuantRMSNorm], over=_C.QuantRMSNorm):
    """RMS normalization over the last axis, around an `nn.RMSNorm` or transformers' Llama-style norm."""

    def __init__(self, norm: nn.Module) -> None:
        tensors = parameters_of(norm)
        epsilon = norm.eps if isinstance(norm, nn.RMSNorm) else getattr(norm, "variance_epsilon", None)
        fits = epsilon is not None and tensors.keys() == {"weight"} and tensors["weight"].dim() == 1
        _require(self, norm, fits, "an RMS norm over one axis, with a weight and an explicit epsilon")
        super().__init__(lambda own: _C.QuantRMSNorm(own["weight"], epsilon or 0.0), tensors)
        self._inherit(norm)

    @enters_cpp
    def forward(self, x: Tensor) -> Tensor:
        return self.native.forward(x)


class QuantActivation(Wrapper[_C.QuantActivation], over=_C.QuantActivation):
    """An elementwise function, given as a module or by its name in transformers, such as "silu"."""

    def __init__(self, function: str | nn.Module) -> None:
        if isinstance(function, nn.GELU):
            function = "gelu" if function.approximate == "none" else "gelu_pytorch_tanh"
        name = function if isinstance(function, str) else _ACTIVATIONS.get(type(function), "")
        _require(self, function, bool(name), "a function's name, or an nn.SiLU, ReLU, GELU, Sigmoid or Tanh")
        super().__init__(lambda _: _C.QuantActivation(name), {})

    @enters_cpp
    def forward(self, input: Tensor) -> Tensor:
        return self.native.forward(input)
