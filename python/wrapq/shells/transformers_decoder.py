"""A `QuantTextModel` that stands in for the decoder inside a transformers model."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from wrapq import _C
from wrapq.batches import Call
from wrapq.shells.base import Wrapper
from wrapq.shells.cache import given_cache
from wrapq.shells.layers import QuantEmbedding
from wrapq.shells.text_model import QuantTextModel, text_tensors

_INPUTS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "inputs_embeds",
    "visual_pos_masks",
    "deepstack_visual_embeds",
)


class _Entered(BaseException):
    """Stops the outer model where it calls its decoder, and carries that call."""


class TransformersDecoder(QuantTextModel):
    """Has the children, arguments and outputs of transformers' decoder. The outer model holds its head."""

    embed_tokens: QuantEmbedding

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._all_shells = list(super()._shells())
        self.outer_modules = {name: shell for name, shell in self.named_children() if name == "lm_head"}
        self._modules = dict(self.get_submodule(self.native.prefix)._modules)
        self.config = model.get_submodule(self.native.prefix).config
        self.vocab_size = self.config.vocab_size
        self.embed_tokens.typed_like = self.get_submodule("norm")._parameters

    def install(self, model: nn.Module) -> nn.Module:
        """Takes the place of the decoder and the head in `model`. Returns the model, or itself for a bare one."""
        if not self.native.prefix:
            return self
        for name, shell in {self.native.prefix: self, **self.outer_modules}.items():
            model.set_submodule(name, shell)
        return model

    def _shells(self) -> Iterator[Wrapper[Any]]:
        return iter(self._all_shells)

    @property
    def device(self) -> torch.device:
        return self.get_parameter("norm.weight").device

    @property
    def dtype(self) -> torch.dtype:
        return self.get_parameter("norm.weight").dtype

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        visual_pos_masks: Tensor | None = None,
        deepstack_visual_embeds: list[Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        from transformers import DynamicCache
        from transformers.modeling_outputs import BaseModelOutputWithPast

        if self._option("output_attentions", kwargs.get("output_attentions")):
            raise _C.Error("a prepared decoder keeps no attention weights. Leave output_attentions out.")
        cache = given_cache(cache, kwargs)
        if cache is None and self._option("use_cache", use_cache):
            cache = DynamicCache(config=self.config)
        wanted = self._option("output_hidden_states", kwargs.get("output_hidden_states"))
        keep_states = wanted is not None and wanted is not False
        decoded = self.decode(
            input_ids=input_ids,
            attention_mask=_one_mask(attention_mask),
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            visual_pos_masks=visual_pos_masks,
            deepstack_visual_embeds=deepstack_visual_embeds,
            cache=cache,
            output_hidden_states=keep_states,
        )
        states = _selected(decoded.hidden_states, wanted) if keep_states else None
        fields: list[Any] = [decoded.last_hidden_state, cache, states]
        outputs = BaseModelOutputWithPast(*fields)
        return outputs if self._option("return_dict", kwargs.get("return_dict")) else outputs.to_tuple()

    def _option(self, name: str, given: Any) -> Any:
        return getattr(self.config, name, None) if given is None else given

    def inputs_for(self, model: nn.Module, call: Call) -> _C.Batch:
        """What `model` hands this decoder for `call`. The decoder and all that follows it are not run."""

        def stop(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            raise _Entered(inspect.signature(self.forward).bind(*args, **kwargs).arguments)

        try:
            with self.register_forward_pre_hook(stop, with_kwargs=True):
                call.run(model)
        except _Entered as entered:
            arguments = entered.args[0]
            return _C.Batch([], text_tensors({name: arguments.get(name) for name in _INPUTS}))
        raise _C.Error(f"calibrate: a batch never reached the decoder of the {type(model).__name__}.")


def _one_mask(mask: Any) -> Any:
    """For a static cache, `generate` makes a finished mask for each kind of layer."""
    if not isinstance(mask, dict):
        return mask
    if len(mask) != 1:
        raise _C.Error(
            f"a prepared decoder takes one attention mask, not one each for {', '.join(sorted(mask))}. "
            "Use the default, dynamic cache."
        )
    return next(iter(mask.values()))


def _selected(states: list[Tensor], wanted: bool | int | list[int]) -> tuple[Tensor | None, ...]:
    """`output_hidden_states` may list indices, and transformers then leaves None at the others."""
    if wanted is True:
        return tuple(states)
    indices = [wanted] if isinstance(wanted, int) else wanted
    return tuple(
        state if i in indices or i - len(states) in indices else None for i, state in enumerate(states)
    )
