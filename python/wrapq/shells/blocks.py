"""Shells of a decoder's parts. Each is built around transformers' module, and called like it."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from wrapq import _C
from wrapq.shells.base import Wrapper, enters_cpp, parameters_of
from wrapq.shells.binding import Tensors
from wrapq.shells.cache import as_kv_cache, given_cache

RopeTables = tuple[Tensor, Tensor]


def config_of(module: nn.Module) -> _C.TextConfig:
    """The configuration that a transformers module holds."""
    config: Any = getattr(module, "config", None)
    if not hasattr(config, "to_json_string"):
        raise _C.Error(f"a {type(module).__name__} is no part of a transformers decoder: it has no config.")
    return _C.TextConfig.from_json(config.to_json_string(use_diff=False))


def require_all_used(shell: nn.Module, tensors: Tensors) -> None:
    """A parameter that the wrapper does not know, such as an adapter's, would be dropped in silence."""
    if unused := sorted(tensors.keys() - parameters_of(shell).keys()):
        raise _C.Error(
            f"{type(shell).__name__} has no place for the parameter '{unused[0]}'. Merge or remove it first."
        )


def _index_of(attention: nn.Module) -> int:
    return int(getattr(attention, "layer_idx", None) or 0)


def _build_rotary(config: _C.TextConfig, _tensors: Tensors) -> _C.QuantRotaryEmbedding:
    return _C.QuantRotaryEmbedding(config.rope, config.head_dim)


def _build_mask(_tensors: Tensors) -> _C.QuantCausalMask:
    return _C.QuantCausalMask()


class QuantMlp(Wrapper[_C.QuantMlp], over=_C.QuantMlp):
    """The gated MLP: down(activation(gate(x)) * up(x))."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__(partial(_C.QuantMlp, config_of(mlp)), parameters_of(mlp))
        require_all_used(self, parameters_of(mlp))

    @enters_cpp
    def forward(self, x: Tensor) -> Tensor:
        return self.native.forward(x)


class QuantRotaryEmbedding(Wrapper[_C.QuantRotaryEmbedding], over=_C.QuantRotaryEmbedding):
    """Makes and quantizes the RoPE tables."""

    def __init__(self, rotary: nn.Module | _C.TextConfig) -> None:
        config = rotary if isinstance(rotary, _C.TextConfig) else config_of(rotary)
        super().__init__(partial(_build_rotary, config), {})

    @enters_cpp
    def forward(self, x: Tensor, position_ids: Tensor) -> RopeTables:
        return self.native.forward(x, position_ids)


class QuantCausalMask(Wrapper[_C.QuantCausalMask], over=_C.QuantCausalMask):
    """Makes and quantizes the additive causal mask, [batch or 1, 1, queries, keys]."""

    def __init__(self) -> None:
        super().__init__(_build_mask, {})

    @enters_cpp
    def forward(
        self,
        hidden: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        layer: int = 0,
        window: int = 0,
    ) -> Tensor:
        return self.native.forward(hidden, attention_mask, position_ids, as_kv_cache(cache), layer, window)


class QuantAttention(Wrapper[_C.QuantAttention], over=_C.QuantAttention):
    """Causal self-attention with grouped queries, RoPE and optional norms on queries and keys."""

    layer_idx = 0

    def __init__(self, attention: nn.Module) -> None:
        index = _index_of(attention)
        super().__init__(partial(_C.QuantAttention, config_of(attention), index), parameters_of(attention))
        require_all_used(self, parameters_of(attention))
        self.layer_idx = index

    @enters_cpp
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: RopeTables,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        """The output, and None in place of the attention weights."""
        cache = as_kv_cache(given_cache(cache, kwargs))
        mask = _C.QuantCausalMask().forward(hidden_states, attention_mask, None, cache, self.layer_idx, 0)
        return self.native.forward(hidden_states, position_embeddings, mask, cache), None


class QuantDecoderLayer(Wrapper[_C.QuantDecoderLayer], over=_C.QuantDecoderLayer):
    """One decoder layer. It makes its own mask and RoPE tables where it is given none."""

    def __init__(self, layer: nn.Module) -> None:
        attention = getattr(layer, "self_attn", layer)
        build = partial(_C.QuantDecoderLayer, config_of(attention), _index_of(attention))
        super().__init__(build, parameters_of(layer))
        require_all_used(self, parameters_of(layer))

    @enters_cpp
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = False,
        position_embeddings: RopeTables | None = None,
        **kwargs: Any,
    ) -> Tensor:
        cache = as_kv_cache(given_cache(cache, kwargs))
        return self.native.forward(hidden_states, attention_mask, position_ids, cache, position_embeddings)
