"""
libwrapq's classes and functions.
"""

from __future__ import annotations

import collections.abc
import os
import pathlib
import types
import typing

import torch

__all__: list[str] = [
    "HISTOGRAM_BINS",
    "Batch",
    "ChannelOp",
    "ChannelStatistics",
    "Comparator",
    "Comparison",
    "Conditioning",
    "ConvOptions",
    "DecoderModel",
    "Difference",
    "EntropyObserver",
    "Error",
    "FileDiff",
    "Format",
    "Group",
    "GroupFit",
    "HistogramObserver",
    "Inspection",
    "KvCache",
    "Layer",
    "Metric",
    "MinMaxObserver",
    "Model",
    "ModelFit",
    "ModuleModel",
    "Moments",
    "MovingAverageObserver",
    "MseObserver",
    "Observer",
    "ObserverFit",
    "OnnxModel",
    "OnnxNode",
    "OnnxValue",
    "ParameterLinks",
    "Peers",
    "PercentileObserver",
    "Perplexity",
    "QuantActivation",
    "QuantAttention",
    "QuantCausalMask",
    "QuantConv",
    "QuantDecoderLayer",
    "QuantEmbedding",
    "QuantIdentity",
    "QuantLayerNorm",
    "QuantLinear",
    "QuantMlp",
    "QuantRMSNorm",
    "QuantRotaryEmbedding",
    "QuantTextModel",
    "QuantizedNode",
    "QuantizedTensor",
    "Quantizer",
    "Range",
    "Recipe",
    "RecoveredRecipe",
    "RopeConfig",
    "Safetensors",
    "SamplingOptions",
    "ScaleDifference",
    "Scaling",
    "Score",
    "SearchResult",
    "Site",
    "Spec",
    "Step",
    "StepNote",
    "Study",
    "StudyOptions",
    "Subject",
    "Target",
    "TensorError",
    "TensorRecord",
    "TextConfig",
    "TextOutputs",
    "Trial",
    "VariantOptions",
    "Variants",
    "Verdict",
    "Wrapper",
    "apply_rope",
    "apply_transform",
    "begin_training",
    "calibrate",
    "check_checkpoint_folder",
    "check_exportable",
    "compare",
    "convert",
    "dequantize_tensor",
    "diff",
    "end_training",
    "export_checkpoint",
    "export_onnx",
    "export_outline",
    "fake_quantize",
    "file_beside",
    "fold_batch_norm",
    "histogram",
    "inspect",
    "is_quantized_op",
    "load",
    "make_observer",
    "merge_inputs",
    "merge_output",
    "min_max",
    "needs_data",
    "pack_codes",
    "prepare",
    "quantize_tensor",
    "quantized_nodes",
    "quantizer_table",
    "quantizer_table_html",
    "quantizers",
    "read_pretrained_weights",
    "read_safetensors",
    "read_text",
    "real_tokens",
    "recover_recipe",
    "register_observer",
    "register_step",
    "restore",
    "sample_text",
    "save",
    "scaling_for",
    "search",
    "sensitivity",
    "slice_range",
    "snapshot",
    "step_notes",
    "study",
    "summarize_steps",
    "unpack_codes",
    "variant_recipe",
    "variant_suffixes",
    "verdict",
    "write_safetensors",
]

class Error(ValueError):
    """
    Bad input or misuse. The message names the place, the rule, the value and the way out.
    """

class Format:
    """
    A set of values that a tensor can be rounded to, before scaling.
    """

    __hash__: typing.ClassVar[None]  # type: ignore[assignment]
    @staticmethod
    def named(name: str) -> Format: ...
    def __copy__(self) -> Format: ...
    def __deepcopy__(self, memo: typing.Any) -> Format: ...
    def __eq__(self, arg0: typing.Any) -> bool: ...
    def __init__(self, name: str) -> None: ...
    def __repr__(self) -> str: ...
    @property
    def bits(self) -> int: ...
    @property
    def highest(self) -> float: ...
    @property
    def is_integer(self) -> bool: ...
    @property
    def is_signed(self) -> bool: ...
    @property
    def kind(self) -> str: ...
    @property
    def lowest(self) -> float: ...
    @property
    def name(self) -> str: ...

class Spec:
    """
    How one tensor is rounded. What is None is chosen for that tensor.
    """

    __hash__: typing.ClassVar[None]  # type: ignore[assignment]
    dynamic: bool
    float16_scale: bool
    format: str
    fp8_scale: bool
    granularity: str | None
    power_of_two: bool
    searched: bool
    symmetric: bool | None
    def __copy__(self) -> Spec: ...
    def __deepcopy__(self, memo: typing.Any) -> Spec: ...
    def __eq__(self, arg0: typing.Any) -> bool: ...
    def __init__(
        self,
        format: str = "int8",
        *,
        granularity: str | None = None,
        axis: typing.SupportsInt | typing.SupportsIndex | None = None,
        group_size: typing.SupportsInt | typing.SupportsIndex = 0,
        symmetric: bool | None = None,
        dynamic: bool = False,
        power_of_two: bool = False,
        observer: str | type = "minmax",
        observer_options: collections.abc.Mapping[str, typing.SupportsFloat | typing.SupportsIndex]
        | None = None,
        float16_scale: bool = False,
        searched: bool = False,
        fp8_scale: bool = False,
    ) -> None: ...
    def __repr__(self) -> str: ...
    def describe(self) -> str: ...
    def is_symmetric(self) -> bool: ...
    def validate(self) -> None: ...
    @property
    def axis(self) -> int | None: ...
    @axis.setter
    def axis(self, arg0: typing.SupportsInt | typing.SupportsIndex | None) -> None: ...
    @property
    def group_size(self) -> int: ...
    @group_size.setter
    def group_size(self, arg0: typing.SupportsInt | typing.SupportsIndex) -> None: ...
    @property
    def observer(self) -> str: ...
    @observer.setter
    def observer(self, arg1: str | type) -> None: ...
    @property
    def observer_options(self) -> dict[str, float]: ...
    @observer_options.setter
    def observer_options(
        self, arg0: collections.abc.Mapping[str, typing.SupportsFloat | typing.SupportsIndex]
    ) -> None: ...

class Target:
    """
    What a runtime needs and does.
    """
    @staticmethod
    def named(name: str) -> Target: ...
    def __init__(self, name: str) -> None: ...
    @property
    def asymmetric(self) -> bool: ...
    @property
    def integer_convolution_output(self) -> bool: ...
    @property
    def keeps_architecture(self) -> bool: ...
    @property
    def name(self) -> str: ...
    @property
    def saturating_products(self) -> bool: ...
    @property
    def weight_only_block(self) -> int: ...
    @property
    def wide_integers(self) -> bool: ...

class Recipe:
    """
    What to quantize and how: a preset, and what differs from it. None leaves tensors in float.
    """

    __hash__: typing.ClassVar[None]  # type: ignore[assignment]
    float16: bool
    optional_steps: bool
    placement: str
    preset: str
    @staticmethod
    def from_json(text: str) -> Recipe: ...
    @staticmethod
    def presets() -> list[str]: ...
    def __copy__(self) -> Recipe: ...
    def __deepcopy__(self, memo: typing.Any) -> Recipe: ...
    def __eq__(self, arg0: typing.Any) -> bool: ...
    def __getstate__(self, /) -> str: ...
    def __init__(
        self,
        preset: str = "w8a8",
        target: str | None = None,
        *,
        placement: str | None = None,
        weights: Spec | str | types.EllipsisType | None = ...,
        tables: Spec | str | types.EllipsisType | None = ...,
        inputs: Spec | str | types.EllipsisType | None = ...,
        activations: Spec | str | types.EllipsisType | None = ...,
        kv_cache: Spec | str | types.EllipsisType | None = ...,
        steps: collections.abc.Sequence[str | type] | None = None,
        skip: collections.abc.Sequence[str | type] | None = None,
        overrides: dict[str | type, Spec | str] | None = None,
        step_samples: typing.SupportsInt | typing.SupportsIndex = 256,
        written_samples: typing.SupportsInt | typing.SupportsIndex | None = None,
        float16: bool | None = None,
    ) -> None: ...
    def __repr__(self) -> str: ...
    def __setstate__(self, arg0: str) -> None: ...
    def to_json(self) -> str: ...
    def validate(self) -> None: ...
    @property
    def accuracy_level(self) -> int: ...
    @accuracy_level.setter
    def accuracy_level(self, arg0: typing.SupportsInt | typing.SupportsIndex) -> None: ...
    @property
    def activations(self) -> Spec | None: ...
    @activations.setter
    def activations(self, arg1: Spec | str | types.EllipsisType | None) -> None: ...
    @property
    def inputs(self) -> Spec | None: ...
    @inputs.setter
    def inputs(self, arg1: Spec | str | types.EllipsisType | None) -> None: ...
    @property
    def kv_cache(self) -> Spec | None: ...
    @kv_cache.setter
    def kv_cache(self, arg1: Spec | str | types.EllipsisType | None) -> None: ...
    @property
    def overrides(self) -> dict[str, Spec]: ...
    @overrides.setter
    def overrides(self, arg1: dict[str | type, Spec | str]) -> None: ...
    @property
    def skip(self) -> list[str]: ...
    @skip.setter
    def skip(self, arg1: collections.abc.Sequence[str | type]) -> None: ...
    @property
    def skip_ops(self) -> list[str]: ...
    @skip_ops.setter
    def skip_ops(self, arg0: collections.abc.Sequence[str]) -> None: ...
    @property
    def step_samples(self) -> int: ...
    @step_samples.setter
    def step_samples(self, arg0: typing.SupportsInt | typing.SupportsIndex) -> None: ...
    @property
    def steps(self) -> list[str]: ...
    @steps.setter
    def steps(self, arg1: collections.abc.Sequence[str | type]) -> None: ...
    @property
    def tables(self) -> Spec | None: ...
    @tables.setter
    def tables(self, arg1: Spec | str | types.EllipsisType | None) -> None: ...
    @property
    def target(self) -> str:
        """
        Setting it also changes the formats that the preset chose for the old target.
        """
    @target.setter
    def target(self, arg1: str) -> None: ...
    @property
    def weights(self) -> Spec | None: ...
    @weights.setter
    def weights(self, arg1: Spec | str | types.EllipsisType | None) -> None: ...
    @property
    def written_samples(self) -> int: ...
    @written_samples.setter
    def written_samples(self, arg0: typing.SupportsInt | typing.SupportsIndex) -> None: ...

class Range:
    """
    Float32 bounds, shaped to broadcast against the tensor.
    """
    def __init__(
        self,
        low: torch.Tensor | typing.SupportsFloat | typing.SupportsIndex,
        high: torch.Tensor | typing.SupportsFloat | typing.SupportsIndex,
    ) -> None: ...
    def __iter__(self) -> collections.abc.Iterator[torch.Tensor]: ...
    @property
    def high(self) -> torch.Tensor: ...
    @property
    def low(self) -> torch.Tensor: ...

class Scaling:
    """
    Float32 scales, and int32 zero points of the same shape.
    """
    def __init__(self, scale: torch.Tensor, zero_point: torch.Tensor) -> None: ...
    @property
    def scale(self) -> torch.Tensor: ...
    @property
    def zero_point(self) -> torch.Tensor: ...

class Observer:
    """
    Watches tensors and chooses a range. A subclass defines observe and range.
    """
    def __init__(self) -> None: ...
    def merge(self, state: collections.abc.Mapping[str, torch.Tensor]) -> None: ...
    def observe(self, x: torch.Tensor) -> None: ...
    def range(self, spec: Spec) -> Range: ...
    def reset(self) -> None: ...
    def state(self) -> dict[str, torch.Tensor]: ...

class HistogramObserver(Observer):
    """
    The base of observers that choose a range from the values' distribution.
    """
    def __init__(self) -> None: ...
    def extremes(self) -> Range: ...
    @property
    def counts(self) -> torch.Tensor | None: ...

class MinMaxObserver(Observer):
    """
    Covers everything that it saw.
    """
    def __init__(self, spec: Spec = ...) -> None: ...
    def widen(
        self,
        range: Range
        | tuple[
            torch.Tensor | typing.SupportsFloat | typing.SupportsIndex,
            torch.Tensor | typing.SupportsFloat | typing.SupportsIndex,
        ],
    ) -> None: ...

class MovingAverageObserver(Observer):
    """
    Averages the batches' extremes.
    """
    def __init__(self, spec: Spec = ...) -> None: ...

class PercentileObserver(HistogramObserver):
    """
    Clips the rarest values.
    """
    def __init__(self, spec: Spec = ...) -> None: ...

class EntropyObserver(HistogramObserver):
    """
    Changes the distribution least.
    """
    def __init__(self, spec: Spec = ...) -> None: ...

class MseObserver(HistogramObserver):
    """
    Gives the least squared error.
    """
    def __init__(self, spec: Spec = ...) -> None: ...

class Quantizer:
    """
    A named place where one tensor is rounded, once it is frozen.
    """

    enabled: bool
    spec: Spec
    def __call__(self, x: torch.Tensor) -> torch.Tensor: ...
    def __init__(self, name: str, spec: Spec) -> None: ...
    def __repr__(self) -> str: ...
    def check_finite(self) -> None: ...
    def codes(self) -> torch.Tensor: ...
    def cover(self, values: torch.Tensor) -> None: ...
    def dequantized(self, dtype: torch.dtype = ...) -> torch.Tensor: ...
    @typing.overload
    def freeze(self) -> None: ...
    @typing.overload
    def freeze(self, scaling: Scaling) -> None: ...
    def observe(self, x: torch.Tensor) -> None: ...
    def quantize(self, x: torch.Tensor) -> torch.Tensor: ...
    def range(self) -> Range: ...
    def reset(self) -> None: ...
    def set_codes(self, codes: torch.Tensor) -> None: ...
    @property
    def aliases(self) -> list[str]: ...
    @property
    def frozen(self) -> bool: ...
    @property
    def has_codes(self) -> bool: ...
    @property
    def has_data(self) -> bool: ...
    @property
    def log_gain(self) -> torch.Tensor | None:
        """
        While the scale is learned, the logarithm of its factor.
        """
    @log_gain.setter
    def log_gain(self, arg1: torch.Tensor) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def observer(self) -> Observer: ...
    @property
    def scale(self) -> torch.Tensor | None: ...
    @property
    def scaling(self) -> Scaling: ...
    @property
    def zero_point(self) -> torch.Tensor | None: ...

class ChannelOp:
    """
    One change to the last axis of a tensor. A transform is a list of them.
    """
    def __init__(
        self, kind: str, values: torch.Tensor, stride: typing.SupportsInt | typing.SupportsIndex = 1
    ) -> None: ...
    @property
    def kind(self) -> str: ...
    @property
    def stride(self) -> int: ...
    @property
    def values(self) -> torch.Tensor: ...

class Site:
    """
    A tensor in a model that a recipe may put a quantizer on.
    """

    quantizer: Quantizer | None
    @property
    def clip(self) -> tuple[float, float] | None:
        """
        The bounds that the model clips the tensor to next.
        """
    @clip.setter
    def clip(
        self,
        arg0: tuple[typing.SupportsFloat | typing.SupportsIndex, typing.SupportsFloat | typing.SupportsIndex]
        | None,
    ) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def overridden(self) -> bool:
        """
        Whether an override chose the spec.
        """
    @property
    def role(self) -> str: ...
    @property
    def transform(self) -> list[ChannelOp]: ...
    @transform.setter
    def transform(self, arg1: collections.abc.Sequence[ChannelOp]) -> None: ...

class Layer:
    """
    A weighted layer as algorithms see it.
    """

    bias_correction: torch.Tensor | None
    bias_offset: torch.Tensor | None
    follows_gain: bool
    follows_shift: bool
    is_read_directly: bool
    def can_divide_outputs(self) -> bool: ...
    def corrected_bias(self) -> torch.Tensor | None: ...
    def divide_outputs(self, factor: torch.Tensor) -> None: ...
    def float_bias(self) -> torch.Tensor | None: ...
    def float_weight(self, device: torch.device | None = None) -> torch.Tensor:
        """
        In float32, as steps have transformed it.
        """
    def observe_weight(self, values: torch.Tensor) -> None:
        """
        Shows a weight to its quantizer, with the room that the target's kernels need.
        """
    @property
    def bias(self) -> torch.Tensor | None: ...
    @property
    def curvature(self) -> list[torch.Tensor]:
        """
        While steps run, what `weigh` found: square blocks along the diagonal of [out, out].
        """
    @property
    def folded_norm(self) -> str: ...
    @property
    def input_site(self) -> Site: ...
    @property
    def input_transform(self) -> list[ChannelOp]: ...
    @input_transform.setter
    def input_transform(self, arg1: collections.abc.Sequence[ChannelOp]) -> None: ...
    @property
    def is_transformed(self) -> bool: ...
    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def output_site(self) -> Site: ...
    @property
    def output_transform(self) -> list[ChannelOp]: ...
    @output_transform.setter
    def output_transform(self, arg1: collections.abc.Sequence[ChannelOp]) -> None: ...
    @property
    def weight(self) -> torch.Tensor: ...
    @property
    def weight_site(self) -> Site: ...

class Wrapper:
    """
    A C++ module whose tensors can be quantized.
    """
    def inner_wrappers(self) -> list[tuple[str, Wrapper]]: ...
    def own_parameters(self) -> list[tuple[str, torch.Tensor]]: ...
    def site_name(self, own: str) -> str | None:
        """
        The whole name of one of its own sites.
        """
    @property
    def layer(self) -> Layer | None: ...
    @property
    def prepared(self) -> bool: ...

class ParameterLinks:
    def __init__(self) -> None: ...
    def add(self, wrapper: Wrapper, parameters: typing.Any) -> None: ...
    def rebind(self) -> None: ...

class ConvOptions:
    """
    A convolution's settings, with one entry a spatial axis.
    """
    def __init__(
        self,
        stride: collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex],
        padding: collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex],
        dilation: collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex],
        output_padding: collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex],
        groups: typing.SupportsInt | typing.SupportsIndex,
        transposed: bool,
        same_padding: bool,
        padding_mode: str,
    ) -> None: ...
    @property
    def dilation(self) -> list[int]: ...
    @property
    def groups(self) -> int: ...
    @property
    def output_padding(self) -> list[int]: ...
    @property
    def padding(self) -> list[int]: ...
    @property
    def padding_mode(self) -> str: ...
    @property
    def stride(self) -> list[int]: ...
    @property
    def transposed(self) -> bool: ...

class QuantLinear(Wrapper):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None: ...
    def forward(self, x: torch.Tensor) -> torch.Tensor: ...
    def mark_as_head(self) -> None: ...

class QuantEmbedding(Wrapper):
    def __init__(
        self, weight: torch.Tensor, padding_index: typing.SupportsInt | typing.SupportsIndex | None
    ) -> None: ...
    def forward(self, ids: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor: ...

class QuantConv(Wrapper):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, options: ConvOptions) -> None: ...
    def forward(self, x: torch.Tensor) -> torch.Tensor: ...
    @property
    def options(self) -> ConvOptions: ...
    @property
    def outer_padding(self) -> list[int]: ...

class QuantLayerNorm(Wrapper):
    def __init__(
        self,
        shape: collections.abc.Sequence[typing.SupportsInt | typing.SupportsIndex],
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        epsilon: typing.SupportsFloat | typing.SupportsIndex,
    ) -> None: ...
    def forward(self, x: torch.Tensor) -> torch.Tensor: ...

class QuantRMSNorm(Wrapper):
    def __init__(
        self, weight: torch.Tensor, epsilon: typing.SupportsFloat | typing.SupportsIndex
    ) -> None: ...
    def forward(self, x: torch.Tensor) -> torch.Tensor: ...

class QuantActivation(Wrapper):
    def __init__(self, function: str) -> None: ...
    def forward(self, x: torch.Tensor) -> torch.Tensor: ...

class QuantIdentity(Wrapper):
    def __init__(self, role: str) -> None: ...
    def forward(self, x: torch.Tensor) -> torch.Tensor: ...

class RopeConfig:
    """
    Rotary position embedding, with every default filled in.
    """
    @property
    def attention_factor(self) -> float: ...
    @property
    def beta_fast(self) -> float: ...
    @property
    def beta_slow(self) -> float: ...
    @property
    def factor(self) -> float: ...
    @property
    def high_frequency_factor(self) -> float: ...
    @property
    def kind(self) -> str: ...
    @property
    def low_frequency_factor(self) -> float: ...
    @property
    def original_length(self) -> int: ...
    @property
    def sections(self) -> list[int]: ...
    @property
    def theta(self) -> float: ...
    @property
    def truncate(self) -> bool: ...

class TextConfig:
    """
    A decoder of the Llama, Mistral, Qwen2, Qwen3 or Qwen3-VL family.
    """

    tied_head: bool
    @staticmethod
    def from_json(text: str) -> TextConfig: ...
    def __getstate__(self, /) -> tuple: ...
    def __setstate__(self, arg0: tuple) -> None: ...
    @property
    def activation(self) -> str: ...
    @property
    def bos_token(self) -> int | None: ...
    @property
    def eos_tokens(self) -> list[int]: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def intermediate_size(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def layers(self) -> int: ...
    @property
    def max_positions(self) -> int: ...
    @property
    def mlp_bias(self) -> bool: ...
    @property
    def model_type(self) -> str: ...
    @property
    def norm_epsilon(self) -> float: ...
    @property
    def output_bias(self) -> bool: ...
    @property
    def qk_norm(self) -> bool: ...
    @property
    def qkv_bias(self) -> bool: ...
    @property
    def rope(self) -> RopeConfig: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def windows(self) -> list[int]: ...

class KvCache:
    """
    The keys and values of earlier tokens.
    """
    @typing.overload
    def __init__(self) -> None: ...
    @typing.overload
    def __init__(self, entries: collections.abc.Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None: ...
    def length(self, layer: typing.SupportsInt | typing.SupportsIndex) -> int:
        """
        How many tokens the layer has seen.
        """
    def span(
        self,
        layer: typing.SupportsInt | typing.SupportsIndex,
        new_tokens: typing.SupportsInt | typing.SupportsIndex,
    ) -> tuple[int, int]:
        """
        The first position that update will return, and how many.
        """
    def update(
        self, layer: typing.SupportsInt | typing.SupportsIndex, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]: ...
    @property
    def entries(self) -> list[tuple[torch.Tensor, torch.Tensor]]: ...

class QuantRotaryEmbedding(Wrapper):
    def __init__(self, config: RopeConfig, head_dim: typing.SupportsInt | typing.SupportsIndex) -> None: ...
    def forward(self, like: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]: ...

class QuantCausalMask(Wrapper):
    def __init__(self) -> None: ...
    def forward(
        self,
        hidden: torch.Tensor,
        attention_mask: torch.Tensor | None,
        positions: torch.Tensor | None,
        cache: KvCache | None,
        layer: typing.SupportsInt | typing.SupportsIndex,
        window: typing.SupportsInt | typing.SupportsIndex,
    ) -> torch.Tensor: ...

class QuantMlp(Wrapper):
    def __init__(self, config: TextConfig, tensors: collections.abc.Mapping[str, torch.Tensor]) -> None: ...
    def forward(self, hidden: torch.Tensor) -> torch.Tensor: ...

class QuantAttention(Wrapper):
    def __init__(
        self,
        config: TextConfig,
        layer: typing.SupportsInt | typing.SupportsIndex,
        tensors: collections.abc.Mapping[str, torch.Tensor],
    ) -> None: ...
    def forward(
        self,
        hidden: torch.Tensor,
        tables: tuple[torch.Tensor, torch.Tensor],
        additive_mask: torch.Tensor,
        cache: KvCache | None,
    ) -> torch.Tensor: ...

class QuantDecoderLayer(Wrapper):
    def __init__(
        self,
        config: TextConfig,
        index: typing.SupportsInt | typing.SupportsIndex,
        tensors: collections.abc.Mapping[str, torch.Tensor],
    ) -> None: ...
    def forward(
        self,
        hidden: torch.Tensor,
        attention_mask: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        cache: KvCache | None,
        tables: tuple[torch.Tensor, torch.Tensor] | None,
    ) -> torch.Tensor: ...

class TextOutputs:
    """
    What a text model computes before its head.
    """
    @property
    def hidden_states(self) -> list[torch.Tensor]: ...
    @property
    def last_hidden_state(self) -> torch.Tensor: ...

class QuantTextModel(Wrapper):
    @staticmethod
    def from_pretrained(folder: os.PathLike | str | bytes, dtype: torch.dtype) -> QuantTextModel: ...
    def __init__(self, config: TextConfig, tensors: collections.abc.Mapping[str, torch.Tensor]) -> None: ...
    def decode(
        self,
        inputs: collections.abc.Mapping[str, torch.Tensor],
        cache: KvCache | None,
        output_hidden_states: bool,
    ) -> TextOutputs: ...
    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        cache: KvCache | None,
    ) -> torch.Tensor: ...
    @property
    def config(self) -> TextConfig: ...
    @property
    def prefix(self) -> str: ...

class Batch:
    """
    The tensors of one call.
    """
    def __init__(
        self, args: collections.abc.Sequence[torch.Tensor], kwargs: collections.abc.Mapping[str, torch.Tensor]
    ) -> None: ...
    @property
    def args(self) -> list[torch.Tensor]: ...
    @property
    def kwargs(self) -> dict[str, torch.Tensor]: ...

class Model:
    """
    What algorithms need of a model, whichever framework runs it.
    """
    def bare_layers(self) -> list[str]: ...
    def layers(self) -> list[Layer]: ...
    def run(self, batch: Batch) -> list[torch.Tensor]: ...
    def sites(self) -> list[Site]: ...
    def split(self, batch: Batch) -> list[Batch]:
        """
        The samples in a batch, without their padding.
        """
    @property
    def converted(self) -> bool: ...
    @property
    def recipe(self) -> Recipe | None: ...
    @property
    def stepped(self) -> bool: ...
    @property
    def training(self) -> bool: ...

class ModuleModel(Model):
    """
    Named wrappers, and a function that runs them.
    """
    def __init__(
        self,
        roots: collections.abc.Sequence[tuple[str, Wrapper]],
        forward: collections.abc.Callable[[Batch], collections.abc.Sequence[torch.Tensor]],
        bare_layers: collections.abc.Sequence[str],
    ) -> None: ...
    def add_channel_space(
        self, writers: collections.abc.Sequence[Layer], readers: collections.abc.Sequence[Layer]
    ) -> None: ...

class SamplingOptions:
    """
    How much text a model samples, and from which seed.
    """
    def __init__(
        self,
        samples: typing.SupportsInt | typing.SupportsIndex = 16,
        length: typing.SupportsInt | typing.SupportsIndex = 256,
        seed: typing.SupportsInt | typing.SupportsIndex = 0,
    ) -> None: ...
    @property
    def length(self) -> int: ...
    @length.setter
    def length(self, arg0: typing.SupportsInt | typing.SupportsIndex) -> None: ...
    @property
    def samples(self) -> int: ...
    @samples.setter
    def samples(self, arg0: typing.SupportsInt | typing.SupportsIndex) -> None: ...
    @property
    def seed(self) -> int: ...
    @seed.setter
    def seed(self, arg0: typing.SupportsInt | typing.SupportsIndex) -> None: ...

class DecoderModel(Model):
    """
    A text model as a Model.
    """

    sampling: SamplingOptions
    def __init__(self, model: QuantTextModel) -> None: ...

class StepNote:
    """
    What one step decided for one place: a layer, a group's first layer, or 'model'.
    """
    def __init__(
        self,
        step: str,
        place: str,
        applied: bool,
        detail: str = "",
        error_before: typing.SupportsFloat | typing.SupportsIndex = 0.0,
        error_after: typing.SupportsFloat | typing.SupportsIndex = 0.0,
    ) -> None: ...
    def __repr__(self) -> str: ...
    @property
    def applied(self) -> bool: ...
    @property
    def detail(self) -> str: ...
    @property
    def error_after(self) -> float: ...
    @property
    def error_before(self) -> float: ...
    @property
    def place(self) -> str: ...
    @property
    def step(self) -> str: ...

class Conditioning:
    """
    What is done to a group's input before it is rounded: mix((x - centre) / factor).
    """
    def __init__(
        self,
        centre: torch.Tensor | None = None,
        factor: torch.Tensor | None = None,
        mix: torch.Tensor | None = None,
    ) -> None: ...
    def transform(self) -> list[ChannelOp]: ...
    @property
    def centre(self) -> torch.Tensor | None: ...
    @property
    def factor(self) -> torch.Tensor | None: ...
    @property
    def mix(self) -> torch.Tensor | None: ...

class ChannelStatistics:
    """
    Of each channel of a group's plain input.
    """
    @property
    def high(self) -> torch.Tensor: ...
    @property
    def low(self) -> torch.Tensor: ...
    @property
    def mean(self) -> torch.Tensor: ...
    @property
    def mean_square(self) -> torch.Tensor: ...

class Moments:
    """
    Means over the fitted rows of a group's conditioned input.
    """
    @property
    def hessian(self) -> torch.Tensor: ...
    @property
    def mean_input(self) -> torch.Tensor: ...
    @property
    def mean_miss(self) -> torch.Tensor: ...
    @property
    def pull(self) -> torch.Tensor | None: ...
    @property
    def rows(self) -> float: ...

class Group:
    """
    The Linear layers that read one tensor, or one convolution.
    """
    def tie(self, values: torch.Tensor) -> torch.Tensor:
        """
        Gives channels that must share a factor their largest value.
        """
    @property
    def can_fold(self) -> bool:
        """
        Whether a conditioning's factor costs nothing at inference.
        """
    @property
    def layers(self) -> list[Layer]: ...
    @property
    def name(self) -> str: ...
    @property
    def writes_residual(self) -> bool: ...

class GroupFit:
    """
    One group as steps see it. Its errors are measured on rows that were not fitted.
    """

    conditioning: Conditioning
    @typing.overload
    def error(self, candidate: Conditioning, round_weights: bool = True) -> float: ...
    @typing.overload
    def error(self, layer: Layer, values: torch.Tensor, offset: torch.Tensor | None = None) -> float: ...
    def moments(self) -> Moments: ...
    def note(self, note: StepNote) -> None: ...
    def price(self, candidate: Conditioning) -> float: ...
    def rounded(self, layer: Layer) -> torch.Tensor: ...
    def rows_of(self, layer: Layer) -> tuple[int, int]: ...
    def set_rounded(self, layer: Layer, values: torch.Tensor, scaling: Scaling) -> None: ...
    @property
    def group(self) -> Group: ...
    @property
    def input_spec(self) -> Spec | None: ...
    @property
    def recipe(self) -> Recipe: ...
    @property
    def statistics(self) -> ChannelStatistics: ...
    @property
    def weight(self) -> torch.Tensor: ...
    @property
    def weight_spec(self) -> Spec | None: ...

class ModelFit:
    """
    The whole model as steps see it.
    """
    def error(self, chosen: collections.abc.Callable[[Site], bool]) -> float: ...
    def groups(self) -> list[Group]: ...
    def note(self, note: StepNote) -> None: ...
    @property
    def fitted(self) -> list[Batch]: ...
    @property
    def held_out(self) -> list[Batch]: ...
    @property
    def model(self) -> Model: ...

class Step:
    """
    An algorithm that changes how a model is rounded, and not its float function.
    """

    phase: typing.ClassVar[str] = "correction"
    def __init__(self) -> None: ...
    def begin(self, fit: ModelFit) -> None:
        """
        Before any group.
        """
    def end(self, fit: ModelFit) -> None:
        """
        After all groups, and before ranges are set.
        """
    def on_group(self, fit: GroupFit) -> None:
        """
        For each group, in the order in which they run.
        """
    def survey(self, fit: ModelFit, progress: collections.abc.Callable[[str, int, int], None]) -> None:
        """
        After every step's `begin`, and again in a resumed run. It changes nothing.
        """
    def tune(self, fit: ModelFit, progress: collections.abc.Callable[[str, int, int], None]) -> None:
        """
        After ranges are set.
        """

class Peers:
    """
    The processes that share one calibration. This one is alone.
    """
    def __init__(self) -> None: ...
    def gather(self, own: collections.abc.Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        """
        Every process's tensors, by rank.
        """
    def rank(self) -> int: ...
    def size(self) -> int: ...
    def sum(self, own: torch.Tensor) -> torch.Tensor:
        """
        The sum of every process's tensor.
        """

class Comparison:
    """
    How far a quantized output is from the float one.
    """
    def __repr__(self) -> str: ...
    def _repr_html_(self) -> str: ...
    def to_html(self) -> str: ...
    def to_json(self) -> str: ...
    def to_string(self) -> str: ...
    @property
    def cosine(self) -> float: ...
    @property
    def elements(self) -> int: ...
    @property
    def max_abs_diff(self) -> float: ...
    @property
    def mean_abs_diff(self) -> float: ...
    @property
    def name(self) -> str: ...
    @property
    def non_finite(self) -> int: ...
    @property
    def others(self) -> list[Comparison]:
        """
        The model's further outputs.
        """
    @property
    def peir(self) -> float:
        """
        max|quantized - float| / (max float - min float), a fraction.
        """
    @property
    def points(self) -> list[tuple[float, float]]: ...
    @property
    def sqnr_db(self) -> float: ...

class Comparator:
    """
    Compares named outputs over any number of batches.
    """
    def __init__(self) -> None: ...
    def add(
        self, name: str, expected: torch.Tensor, actual: torch.Tensor, real: torch.Tensor | None = None
    ) -> None: ...
    def result(self) -> Comparison: ...

class TensorError:
    """
    What one quantizer alone does to its tensor's typical row.
    """
    @property
    def format(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def sqnr_db(self) -> float: ...

class Perplexity:
    """
    Of the float and the quantized model.
    """
    @property
    def margin(self) -> float:
        """
        How much of the rise may be chance.
        """
    @property
    def quantized(self) -> float: ...
    @property
    def reference(self) -> float: ...
    @property
    def rise(self) -> float:
        """
        A fraction.
        """

class Verdict:
    """
    How much of a model its quantization has kept.
    """
    def __getstate__(
        self, /
    ) -> tuple[
        int,
        int,
        float,
        float,
        int,
        tuple[float, float, int, tuple[float, float, float] | None] | None,
        list[tuple[str, str, float]],
        int,
    ]: ...
    def __repr__(self) -> str: ...
    def __setstate__(
        self,
        arg0: tuple[
            typing.SupportsInt | typing.SupportsIndex,
            typing.SupportsInt | typing.SupportsIndex,
            typing.SupportsFloat | typing.SupportsIndex,
            typing.SupportsFloat | typing.SupportsIndex,
            typing.SupportsInt | typing.SupportsIndex,
            tuple[
                typing.SupportsFloat | typing.SupportsIndex,
                typing.SupportsFloat | typing.SupportsIndex,
                typing.SupportsInt | typing.SupportsIndex,
                tuple[
                    typing.SupportsFloat | typing.SupportsIndex,
                    typing.SupportsFloat | typing.SupportsIndex,
                    typing.SupportsFloat | typing.SupportsIndex,
                ]
                | None,
            ]
            | None,
            collections.abc.Sequence[tuple[str, str, typing.SupportsFloat | typing.SupportsIndex]],
            typing.SupportsInt | typing.SupportsIndex,
        ],
    ) -> None: ...
    def to_json(self) -> str: ...
    def to_string(self) -> str: ...
    @property
    def cosine(self) -> float: ...
    @property
    def grade(self) -> str: ...
    @property
    def headline(self) -> str: ...
    @property
    def kl(self) -> float | None: ...
    @property
    def non_finite(self) -> int: ...
    @property
    def perplexity(self) -> Perplexity | None: ...
    @property
    def samples(self) -> int: ...
    @property
    def source(self) -> str: ...
    @property
    def sqnr_db(self) -> float: ...
    @property
    def tensors(self) -> list[TensorError]: ...
    @property
    def tokens(self) -> int | None: ...
    @property
    def top1_agreement(self) -> float | None: ...
    @property
    def worst_tensors(self) -> list[TensorError]: ...

class Safetensors:
    """
    The contents of one safetensors file.
    """
    def __init__(
        self,
        tensors: collections.abc.Mapping[str, torch.Tensor],
        metadata: collections.abc.Mapping[str, str] = {},
    ) -> None: ...
    @property
    def metadata(self) -> dict[str, str]: ...
    @property
    def tensors(self) -> dict[str, torch.Tensor]: ...

class OnnxValue:
    """
    An input or an output of an ONNX model.
    """
    @property
    def dtype(self) -> torch.dtype | None: ...
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> list[int | str] | None: ...

class OnnxNode:
    """
    A node that has a weight or a quantizer.
    """
    @property
    def float_reason(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def op_type(self) -> str: ...
    @property
    def quantizers(self) -> list[str]: ...

class OnnxModel(Model):
    """
    An ONNX file as a Model.
    """
    def __init__(
        self,
        path: os.PathLike | str | bytes,
        open: collections.abc.Callable[
            [bytes, dict[str, torch.Tensor], bool],
            collections.abc.Callable[
                [dict[str, torch.Tensor], list[str]], collections.abc.Sequence[torch.Tensor]
            ],
        ],
    ) -> None: ...
    def float_copy(self) -> OnnxModel: ...
    def forward(self, batch: Batch) -> list[tuple[str, torch.Tensor]]: ...
    def nodes(self) -> list[OnnxNode]: ...
    @property
    def files(self) -> list[pathlib.Path]: ...
    @property
    def inputs(self) -> list[OnnxValue]: ...
    @property
    def outputs(self) -> list[OnnxValue]: ...

class QuantizedNode:
    """
    A node that reads a dequantized tensor.
    """
    @property
    def activation(self) -> str: ...
    @property
    def bias(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def op_type(self) -> str: ...
    @property
    def weights(self) -> str: ...

class QuantizedTensor:
    """
    One tensor that a file rounds.
    """
    @property
    def dynamic(self) -> bool: ...
    @property
    def granularity(self) -> str: ...
    @property
    def group_size(self) -> int: ...
    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def scale(self) -> torch.Tensor | None: ...
    @property
    def symmetric(self) -> bool: ...
    @property
    def type(self) -> str: ...

class Inspection:
    """
    How an ONNX file is quantized.
    """
    def __repr__(self) -> str: ...
    def to_json(self) -> str: ...
    def to_string(self) -> str: ...
    @property
    def dequantize_nodes(self) -> int: ...
    @property
    def float_layers(self) -> list[str]: ...
    @property
    def groups(self) -> dict[str, int]: ...
    @property
    def metadata(self) -> dict[str, str]: ...
    @property
    def opset(self) -> int: ...
    @property
    def problems(self) -> dict[str, list[str]]: ...
    @property
    def producer(self) -> str: ...
    @property
    def quantize_nodes(self) -> int: ...
    @property
    def recipe(self) -> Recipe | None: ...
    @property
    def summary(self) -> str: ...
    @property
    def tensors(self) -> list[QuantizedTensor]: ...

class Difference:
    """
    One place that two files round differently.
    """
    @property
    def first(self) -> str: ...
    @property
    def place(self) -> str: ...
    @property
    def second(self) -> str: ...

class ScaleDifference:
    """
    The second file's scale over the first's.
    """
    @property
    def place(self) -> str: ...
    @property
    def ratio(self) -> float: ...

class FileDiff:
    """
    What differs between two quantized files of one network.
    """
    def __repr__(self) -> str: ...
    def to_json(self) -> str: ...
    def to_string(self) -> str: ...
    @property
    def forms(self) -> list[Difference]: ...
    @property
    def layout(self) -> list[Difference]: ...
    @property
    def matched(self) -> int: ...
    @property
    def same_layout(self) -> bool: ...
    @property
    def scales(self) -> list[ScaleDifference]: ...

class ObserverFit:
    """
    How well an observer explains a file's scales.
    """
    @property
    def error(self) -> float: ...
    @property
    def observer(self) -> str: ...
    @property
    def options(self) -> dict[str, float]: ...

class RecoveredRecipe:
    """
    The recipe that gives a file's layout.
    """
    def __repr__(self) -> str: ...
    def to_json(self) -> str: ...
    def to_string(self) -> str: ...
    @property
    def observers(self) -> list[ObserverFit]: ...
    @property
    def recipe(self) -> Recipe: ...
    @property
    def unreproduced(self) -> list[str]: ...

class VariantOptions:
    """
    The settings of Transformers.js's own script.
    """

    per_channel: bool
    reduce_range: bool
    symmetric: bool
    def __init__(
        self,
        *,
        per_channel: bool = True,
        reduce_range: bool = False,
        block_size: typing.SupportsInt | typing.SupportsIndex | None = None,
        symmetric: bool = True,
        accuracy_level: typing.SupportsInt | typing.SupportsIndex = 0,
        quant_type: typing.SupportsInt | typing.SupportsIndex = 1,
        op_block_list: collections.abc.Sequence[str] = [],
    ) -> None: ...
    @property
    def accuracy_level(self) -> int: ...
    @accuracy_level.setter
    def accuracy_level(self, arg0: typing.SupportsInt | typing.SupportsIndex) -> None: ...
    @property
    def block_size(self) -> int | None: ...
    @block_size.setter
    def block_size(self, arg0: typing.SupportsInt | typing.SupportsIndex | None) -> None: ...
    @property
    def op_block_list(self) -> list[str]: ...
    @op_block_list.setter
    def op_block_list(self, arg0: collections.abc.Sequence[str]) -> None: ...
    @property
    def quant_type(self) -> int: ...
    @quant_type.setter
    def quant_type(self, arg0: typing.SupportsInt | typing.SupportsIndex) -> None: ...

class Variants:
    """
    Writes a float model in any of the modes.
    """
    def __init__(
        self, model: OnnxModel, options: VariantOptions, calibration: collections.abc.Sequence[Batch]
    ) -> None: ...
    def write(
        self,
        mode: str,
        path: os.PathLike | str | bytes,
        max_file_bytes: typing.SupportsInt | typing.SupportsIndex | None,
        progress: collections.abc.Callable[[str, int, int], None] | None,
    ) -> tuple[list[pathlib.Path], int, int]: ...

class Score:
    """
    A metric's figure, with its 95% interval.
    """
    @property
    def high(self) -> float: ...
    @property
    def loss(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def margin(self) -> float: ...
    @property
    def metric(self) -> str: ...
    @property
    def value(self) -> float: ...

class Trial:
    """
    The model with some of its quantizers on.
    """
    @property
    def bytes(self) -> int: ...
    @property
    def is_neutral(self) -> bool: ...
    @property
    def metric(self) -> float: ...
    @property
    def milliseconds(self) -> float: ...
    @property
    def name(self) -> str: ...
    @property
    def quantizers(self) -> list[str]: ...
    @property
    def samples(self) -> int: ...
    @property
    def scores(self) -> list[Score]: ...
    @property
    def sqnr_db(self) -> float: ...
    @property
    def time_share(self) -> float: ...

class TensorRecord:
    """
    One rounded tensor in a study.
    """
    @property
    def format(self) -> str: ...
    @property
    def high(self) -> float: ...
    @property
    def histogram(self) -> list[int]: ...
    @property
    def low(self) -> float: ...
    @property
    def name(self) -> str: ...
    @property
    def part(self) -> str: ...
    @property
    def sqnr_db(self) -> float: ...

class Study:
    """
    Whether a recipe is worth shipping, and on which parts of the model.
    """
    def __repr__(self) -> str: ...
    def _repr_markdown_(self) -> str: ...
    def to_html(self) -> str: ...
    def to_json(self) -> str: ...
    def to_markdown(self) -> str: ...
    @property
    def everything(self) -> Trial: ...
    @property
    def float16(self) -> Trial: ...
    @property
    def float32(self) -> Trial: ...
    @property
    def most_speedup(self) -> float: ...
    @property
    def neutral(self) -> Trial | None: ...
    @property
    def not_measured(self) -> list[str]: ...
    @property
    def parts(self) -> list[Trial]: ...
    @property
    def reason(self) -> str: ...
    @property
    def recipe(self) -> Recipe: ...
    @property
    def tensors(self) -> list[TensorRecord]: ...
    @property
    def time_by_op(self) -> list[tuple[str, float]]: ...
    @property
    def verdict(self) -> str: ...

class SearchResult:
    """
    A mix of precisions, and how it did on data kept aside.
    """
    def __repr__(self) -> str: ...
    @property
    def checked(self) -> Trial: ...
    @property
    def meets_goal(self) -> bool: ...
    @property
    def raised(self) -> list[tuple[str, str]]: ...
    @property
    def recipe(self) -> Recipe: ...

class Metric:
    """
    A measure of a model's float outputs on one sample.
    """
    @typing.overload
    def __init__(self, name: str) -> None: ...
    @typing.overload
    def __init__(
        self,
        name: str,
        score: collections.abc.Callable[
            [list[torch.Tensor], list[torch.Tensor], Batch], typing.SupportsFloat | typing.SupportsIndex
        ],
        higher_is_better: bool = True,
        tolerance: typing.SupportsFloat | typing.SupportsIndex = 0.01,
    ) -> None: ...
    @property
    def name(self) -> str: ...

class Subject:
    """
    A model that can be quantized again and again.
    """
    def __init__(
        self,
        quantize: collections.abc.Callable[
            [Recipe],
            tuple[
                typing.Any,
                collections.abc.Sequence[Batch],
                collections.abc.Callable[[pathlib.Path], None] | None,
            ],
        ],
        open: collections.abc.Callable[
            [bytes, dict[str, torch.Tensor], bool],
            collections.abc.Callable[
                [dict[str, torch.Tensor], list[str]], collections.abc.Sequence[torch.Tensor]
            ],
        ]
        | None,
        profile: collections.abc.Callable[
            [bytes, dict[str, torch.Tensor], dict[str, torch.Tensor]],
            collections.abc.Sequence[tuple[str, str, typing.SupportsFloat | typing.SupportsIndex]],
        ]
        | None,
    ) -> None: ...

class StudyOptions:
    def __init__(
        self,
        parts: collections.abc.Sequence[tuple[str, str]],
        single_quantizers: bool,
        metrics: collections.abc.Sequence[Metric],
        max_loss: typing.SupportsFloat | typing.SupportsIndex | None,
        least_speedup: typing.SupportsFloat | typing.SupportsIndex | None,
        max_size: typing.SupportsFloat | typing.SupportsIndex | None,
        progress: collections.abc.Callable[[str, int, int], None] | None,
    ) -> None: ...

def apply_rope(x: torch.Tensor, tables: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor: ...
def apply_transform(transform: collections.abc.Sequence[ChannelOp], x: torch.Tensor) -> torch.Tensor: ...
def begin_training(model: Model, learn_scales: bool) -> list[torch.Tensor]: ...
def calibrate(
    model: Model,
    data: collections.abc.Callable[[], Batch | None] | None,
    progress: collections.abc.Callable[[str, int, int], None] | None,
    resume: os.PathLike | str | bytes | None = None,
    peers: Peers | None = None,
    device: torch.device | None = None,
) -> None: ...
def check_checkpoint_folder(folder: os.PathLike | str | bytes) -> None: ...
def check_exportable(model: Model, length: typing.SupportsInt | typing.SupportsIndex | None) -> None: ...
def compare(expected: torch.Tensor, actual: torch.Tensor, real: torch.Tensor | None) -> Comparison: ...
def convert(model: Model, progress: collections.abc.Callable[[str, int, int], None] | None) -> None: ...
def dequantize_tensor(
    codes: torch.Tensor,
    format: str,
    scale: torch.Tensor | typing.SupportsFloat | typing.SupportsIndex,
    zero_point: torch.Tensor | typing.SupportsInt | typing.SupportsIndex | None = None,
    axis: typing.SupportsInt | typing.SupportsIndex | None = None,
    group_size: typing.SupportsInt | typing.SupportsIndex = 0,
    dtype: torch.dtype = ...,
) -> torch.Tensor:
    """
    The values that the codes stand for.
    """

def diff(first: os.PathLike | str | bytes, second: os.PathLike | str | bytes) -> FileDiff: ...
def end_training(model: Model) -> None: ...
def export_checkpoint(
    model: DecoderModel, folder: os.PathLike | str | bytes, config: str
) -> list[pathlib.Path]: ...
def export_onnx(
    model: Model,
    path: os.PathLike | str | bytes,
    example: Batch | None,
    length: typing.SupportsInt | typing.SupportsIndex | None,
    max_file_bytes: typing.SupportsInt | typing.SupportsIndex | None,
    progress: collections.abc.Callable[[str, int, int], None] | None,
) -> tuple[list[pathlib.Path], int, int]: ...
def export_outline(
    model: Model,
    outline: os.PathLike | str | bytes,
    path: os.PathLike | str | bytes,
    max_file_bytes: typing.SupportsInt | typing.SupportsIndex | None,
    progress: collections.abc.Callable[[str, int, int], None] | None,
) -> tuple[list[pathlib.Path], int, int]: ...
@typing.overload
def fake_quantize(
    x: torch.Tensor,
    format: str,
    scale: torch.Tensor | typing.SupportsFloat | typing.SupportsIndex,
    zero_point: torch.Tensor | typing.SupportsInt | typing.SupportsIndex | None = None,
    axis: typing.SupportsInt | typing.SupportsIndex | None = None,
    group_size: typing.SupportsInt | typing.SupportsIndex = 0,
) -> torch.Tensor:
    """
    Rounds x to a format and back, with a straight-through gradient.
    """

@typing.overload
def fake_quantize(x: torch.Tensor, spec: Spec, scaling: Scaling) -> torch.Tensor: ...
def file_beside(owner: os.PathLike | str | bytes, name: str) -> pathlib.Path: ...
def fold_batch_norm(
    layer: Layer,
    name: str,
    mean: torch.Tensor,
    variance: torch.Tensor,
    gain: torch.Tensor | None,
    shift: torch.Tensor | None,
    epsilon: typing.SupportsFloat | typing.SupportsIndex,
) -> None: ...
def histogram(x: torch.Tensor, counts: torch.Tensor) -> None: ...
def inspect(path: os.PathLike | str | bytes) -> Inspection: ...
def is_quantized_op(op: str) -> bool: ...
def load(
    folder: os.PathLike | str | bytes, model: Model, floats: collections.abc.Mapping[str, torch.Tensor]
) -> None: ...
def make_observer(spec: Spec) -> Observer: ...
def merge_inputs(readers: collections.abc.Sequence[Layer]) -> None: ...
def merge_output(writer: Layer, reader: Layer) -> None: ...
def min_max(
    x: torch.Tensor,
    granularity: str = "tensor",
    axis: typing.SupportsInt | typing.SupportsIndex = 0,
    group_size: typing.SupportsInt | typing.SupportsIndex = 0,
) -> Range: ...
def needs_data(model: Model) -> bool: ...
def pack_codes(codes: torch.Tensor, bits: typing.SupportsInt | typing.SupportsIndex) -> torch.Tensor: ...
def prepare(
    model: Model, recipe: Recipe, classes: collections.abc.Mapping[str, collections.abc.Sequence[str]] = {}
) -> None: ...
def quantize_tensor(
    x: torch.Tensor,
    format: str,
    scale: torch.Tensor | typing.SupportsFloat | typing.SupportsIndex,
    zero_point: torch.Tensor | typing.SupportsInt | typing.SupportsIndex | None = None,
    axis: typing.SupportsInt | typing.SupportsIndex | None = None,
    group_size: typing.SupportsInt | typing.SupportsIndex = 0,
) -> torch.Tensor:
    """
    The codes of x, one an element.
    """

def quantized_nodes(path: os.PathLike | str | bytes) -> list[QuantizedNode]:
    """
    The nodes of any tool's ONNX file that read a dequantized tensor.
    """

def quantizer_table(quantizers: collections.abc.Sequence[Quantizer]) -> str: ...
def quantizer_table_html(quantizers: collections.abc.Sequence[Quantizer]) -> str: ...
def quantizers(model: Model) -> list[Quantizer]: ...
def read_pretrained_weights(folder: os.PathLike | str | bytes) -> dict[str, torch.Tensor]: ...
def read_safetensors(path: os.PathLike | str | bytes) -> Safetensors: ...
def read_text(
    path: os.PathLike | str | bytes, max_bytes: typing.SupportsInt | typing.SupportsIndex
) -> bytes: ...
def real_tokens(
    attention_mask: torch.Tensor | None,
    past: typing.SupportsInt | typing.SupportsIndex,
    length: typing.SupportsInt | typing.SupportsIndex,
) -> torch.Tensor | None: ...
@typing.overload
def recover_recipe(path: os.PathLike | str | bytes) -> RecoveredRecipe: ...
@typing.overload
def recover_recipe(
    path: os.PathLike | str | bytes,
    float_model: OnnxModel,
    data: collections.abc.Callable[[], Batch | None],
    progress: collections.abc.Callable[[str, int, int], None] | None,
) -> RecoveredRecipe: ...
def register_observer(name: str, factory: collections.abc.Callable[[Spec], Observer]) -> None: ...
def register_step(name: str, factory: collections.abc.Callable[[], Step]) -> None: ...
def restore(model: Model, description: str, tensors: collections.abc.Mapping[str, torch.Tensor]) -> None: ...
def sample_text(
    model: QuantTextModel,
    options: SamplingOptions,
    progress: collections.abc.Callable[[str, int, int], None] | None,
) -> torch.Tensor: ...
def save(
    model: Model, folder: os.PathLike | str | bytes, floats: collections.abc.Mapping[str, torch.Tensor]
) -> None: ...
def scaling_for(
    range: Range
    | tuple[
        torch.Tensor | typing.SupportsFloat | typing.SupportsIndex,
        torch.Tensor | typing.SupportsFloat | typing.SupportsIndex,
    ],
    spec: Spec,
) -> Scaling: ...
def search(
    subject: Subject,
    recipe: Recipe,
    max_loss: typing.SupportsFloat | typing.SupportsIndex | None,
    max_bytes: typing.SupportsInt | typing.SupportsIndex | None,
    parts: collections.abc.Sequence[tuple[str, str]],
    metric: Metric | None,
    progress: collections.abc.Callable[[str, int, int], None] | None,
) -> SearchResult: ...
def sensitivity(
    model: Model,
    data: collections.abc.Sequence[Batch],
    options: StudyOptions,
    worst: typing.SupportsInt | typing.SupportsIndex,
) -> list[Trial]: ...
def slice_range(x: torch.Tensor, spec: Spec) -> Range: ...
def snapshot(model: Model) -> tuple[str, dict[str, torch.Tensor]]: ...
def step_notes(model: Model) -> list[StepNote]: ...
def study(subject: Subject, recipe: Recipe, options: StudyOptions) -> Study: ...
def summarize_steps(notes: collections.abc.Sequence[StepNote]) -> str: ...
def unpack_codes(
    packed: torch.Tensor,
    bits: typing.SupportsInt | typing.SupportsIndex,
    is_signed: bool,
    shape: tuple[int, ...],
) -> torch.Tensor: ...
def variant_recipe(mode: str, options: VariantOptions) -> Recipe:
    """
    The mode's preset, with the options.
    """

def variant_suffixes() -> list[tuple[str, str]]: ...
def verdict(
    model: Model,
    data: collections.abc.Callable[[], Batch | None] | None,
    progress: collections.abc.Callable[[str, int, int], None] | None,
) -> Verdict: ...
def write_safetensors(path: os.PathLike | str | bytes, contents: Safetensors) -> None: ...

HISTOGRAM_BINS: int = 65536
