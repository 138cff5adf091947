"""The shell of a whole decoder."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from wrapq import _C, hub
from wrapq.shells.base import Wrapper, enters_cpp, parameters_of
from wrapq.shells.binding import Binding, Tensors
from wrapq.shells.blocks import config_of, require_all_used
from wrapq.shells.cache import as_kv_cache

Progress = Callable[[str, int, int], None]

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3VLText")


def is_transformers_part(module: nn.Module, part: str) -> bool:
    """Whether `module` is the `part`, such as "DecoderLayer", of a family that the C++ wrappers implement."""
    kind = type(module)
    return kind.__module__.startswith("transformers.") and any(kind.__name__ == f + part for f in _FAMILIES)


def decoder_names(model: nn.Module) -> list[str]:
    """The names of transformers' decoders in `model`."""
    return [name for name, module in model.named_modules() if is_transformers_part(module, "Model")]


def text_tensors(inputs: Mapping[str, Any]) -> Tensors:
    """A text model's keyword arguments as C++ takes them: without the Nones, and a list of tensors stacked."""
    tensors = {}
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, list | tuple) and all(isinstance(item, Tensor) for item in value):
            if value:
                tensors[name] = torch.stack(list(value))
        elif value is not None:
            raise _C.Error(f"a text model takes '{name}' as a tensor, not a {type(value).__name__}.")
    return tensors


class Origin(NamedTuple):
    """The float model's config.json, and the name or folder that it was loaded from, if that is known."""

    settings: dict[str, Any]
    source: hub.Source | None


def _lasting(source: hub.Source) -> hub.Source:
    """The working folder may change."""
    return Path(source).absolute() if Path(source).is_dir() else source


class QuantTextModel(Wrapper[_C.QuantTextModel], over=_C.QuantTextModel):
    """The decoder of a Llama, Mistral, Qwen2, Qwen3 or Qwen3-VL model, with its head if it has one."""

    _folder: Path | None = None

    def __init__(self, model: nn.Module) -> None:
        names = decoder_names(model)
        if len(names) != 1:
            raise _C.Error(
                "QuantTextModel is built around one Llama, Mistral, Qwen2, Qwen3 or Qwen3-VL decoder, "
                f"and this {type(model).__name__} holds {len(names)}."
            )
        decoder = model.get_submodule(names[0])
        tensors: Tensors = dict(decoder.named_parameters(names[0], remove_duplicate=False))
        config = config_of(decoder)
        # What the model is counts, not what its config says.
        config.tied_head = False
        head = getattr(model, "lm_head", None)
        if type(head) is nn.Linear and head.bias is None:
            tensors["lm_head.weight"] = head.weight
            config.tied_head = head.weight is decoder.get_parameter("embed_tokens.weight")
        super().__init__(partial(_C.QuantTextModel, config), tensors)
        require_all_used(self, tensors)
        pretrained: Any = decoder.config
        settings = json.loads(pretrained.to_json_string()) | {
            "architectures": [type(decoder).__name__.removesuffix("Model") + "ForCausalLM"]
        }
        self.origin = Origin(settings, _lasting(pretrained.name_or_path) if pretrained.name_or_path else None)
        self.train(model.training)

    @staticmethod
    def from_pretrained(source: hub.Source, dtype: torch.dtype = torch.float32) -> "QuantTextModel":
        """Maps the weights of a Hugging Face folder or name. They keep their type; it computes in `dtype`."""
        folder = hub.weights_folder(source)
        model = QuantTextModel.__new__(QuantTextModel)
        native = _C.QuantTextModel.from_pretrained(folder, dtype)
        model._mirror(Binding(partial(_C.QuantTextModel, native.config), native), "", {})
        model._folder = folder.absolute()
        model.origin = Origin(hub.settings_in(folder / "config.json"), _lasting(source))
        return model.eval()

    def _describe(self) -> None:
        self.config: Any = self.native.config
        layers = self.get_submodule(self.native.prefix).get_submodule("layers")
        for index, layer in enumerate(layers.children()):
            # A copy of a layer works alone.
            cast(Wrapper[Any], layer)._build_alone = partial(_C.QuantDecoderLayer, self.config, index)
            cast(Any, layer.self_attn).layer_idx = index

    @enters_cpp
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
    ) -> Tensor:
        """The logits, or the last hidden state if there is no head."""
        return self.native.forward(input_ids, attention_mask, position_ids, as_kv_cache(cache))

    @enters_cpp
    def decode(
        self, *, cache: Any = None, output_hidden_states: bool = False, **inputs: Any
    ) -> _C.TextOutputs:
        """Everything but the head. `inputs` are named as in transformers, and may be `inputs_embeds`."""
        return self.native.decode(text_tensors(inputs), as_kv_cache(cache), output_hidden_states)

    def __deepcopy__(self, memo: dict[int, Any]) -> Wrapper[_C.QuantTextModel]:
        if not self.native.prepared:
            memo.update(self._mapped_again())
        return super().__deepcopy__(memo)

    def _mapped_again(self) -> dict[int, nn.Parameter]:
        """A copy that takes no memory, by `id`, of each parameter that still equals what the files hold."""
        try:
            stored = _C.read_pretrained_weights(self._folder) if self._folder else {}
        except _C.Error:  # The files are gone, so the parameters are copied as usual.
            return {}
        return {
            id(own): nn.Parameter(fresh, own.requires_grad)
            for name, own in parameters_of(self).items()
            if (fresh := stored.get(name)) is not None
            and (fresh.dtype, fresh.device) == (own.dtype, own.device)
            and torch.equal(fresh, own)
        }


def sample_text(
    model: QuantTextModel, options: _C.SamplingOptions | None = None, *, progress: Progress | None = None
) -> Tensor:
    """Token ids, [samples, length], that the model writes by itself. The global random state is left alone."""
    model.rebind()
    return _C.sample_text(model.native, options or _C.SamplingOptions(), progress)
