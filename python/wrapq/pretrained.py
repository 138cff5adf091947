"""Exports a Hugging Face model to float ONNX, with transformers' code and none of the model's own."""

import inspect
import warnings
from ast import literal_eval
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wrapq import _C, hub
from wrapq.containment import check_contained, is_quantized
from wrapq.data.inputs import Feed
from wrapq.data.media import process_audio, process_image
from wrapq.data.processors import has_preprocessor, load_feature_extractor, load_image_processor
from wrapq.foreign import quiet_transformers, refusing
from wrapq.speed import open_session, runner
from wrapq.staging import staged

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
# Float arithmetic in another order stays far above this, and a frozen branch or size falls far below.
_LEAST_SQNR_DB = 50
_ADVICE = "Export it yourself, and give the ONNX file."


def export_pretrained(
    source: hub.Source, path: hub.Source, *, length: int | None = None, preprocessor: hub.Source | None = None
) -> None:
    """Writes a model of text, images or audio as float32 ONNX. Of an encoder-decoder it writes the encoder.

    The batch is dynamic, and so is every axis that the model's preprocessor lets vary. With a `length`, the
    shapes are fixed, for one sequence of that many tokens.
    """
    with quiet_transformers():
        whole = _load(source)
    model = whole.get_encoder() if _needs_decoder_inputs(whole) else whole
    with quiet_transformers(), torch.no_grad(), staged(Path(path)) as draft:
        with refusing(f"cannot export '{source}' to ONNX", _ADVICE):
            traced, other = _examples(model, preprocessor or source, length)
            names = _output_names(model, traced)
            model.register_forward_hook(lambda _model, _args, outputs: tuple(outputs[name] for name in names))
            _export(model, traced, _dynamic_axes(traced, other), names).save(draft)
            expected = dict(zip(names, model(**other), strict=True))
        _check(draft, other, expected, source)
    if model is not whole:
        warnings.warn(f"'{source}' is an encoder-decoder, and only its encoder is exported.", stacklevel=2)


def _load(source: hub.Source) -> Any:
    import transformers

    folder = hub.checkpoint_folder(source)
    settings = hub.settings_in(folder / "config.json")
    check_contained(folder / "config.json")
    if is_quantized(settings):
        raise _C.Error(f"'{source}' is already quantized. Give the float model instead.")
    if "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise _C.Error(f"'{source}' needs code of its own, which wrapq does not run. {_ADVICE}")
    with refusing(f"transformers cannot load '{source}'"):
        model, loading = _model_class(settings).from_pretrained(
            str(folder),
            trust_remote_code=False,
            use_safetensors=True,
            dtype=torch.float32,
            # Plain products, which every runtime has. A config may also name a kernel to download.
            attn_implementation="eager",
            output_loading_info=True,
        )
    # transformers fills these with noise. A missing vector is a mask's or the like, which only training uses.
    tensors = model.state_dict()
    if missing := sorted(name for name in loading["missing_keys"] if tensors[name].dim() > 1):
        raise _C.Error(
            f"'{source}' lacks {len(missing)} of a {type(model).__name__}'s weights, such as '{missing[0]}'. "
            "Check 'architectures' in its config.json."
        )
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False
    model.config.return_dict = True
    return model.eval()


def _model_class(settings: Mapping[str, Any]) -> Any:
    """The class that saved the model, so that it keeps its head."""
    import transformers

    for name in settings.get("architectures") or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    # timm's checkpoints name no class.
    return (
        transformers.AutoModelForImageClassification
        if settings.get("num_classes")
        else transformers.AutoModel
    )


def _takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _needs_decoder_inputs(model: Any) -> bool:
    """A classifier on an encoder-decoder makes its own."""
    return _takes(model, "decoder_input_ids") and (model.can_generate() or model.base_model is model)


def _examples(model: Any, preprocessor: hub.Source, length: int | None) -> tuple[Feed, Feed]:
    """Two batches that differ along every axis that can vary. No size is 1, which the exporter would fix."""
    main = model.main_input_name
    if main == "input_ids" and not isinstance(kinds := model.input_modalities, str) and len(kinds) > 1:
        raise ValueError(f"it takes {' and '.join(kinds)} together")
    if length is not None:
        if main != "input_ids":
            raise _C.Error(f"a length is a number of tokens, and this model takes '{main}'.")
        return _text_example(model, 1, length), _text_example(model, 1, length)
    if main == "input_ids":
        return _text_example(model, 2, 7), _text_example(model, 3, 10)
    if main == "pixel_values":
        samples = [_image_example(model, preprocessor, *size) for size in ((192, 256), (288, 224))]
    else:
        extractor = load_feature_extractor(preprocessor)
        waves = (_noise(seconds * extractor.sampling_rate) - 0.5 for seconds in (1, 2))
        samples = [process_audio(extractor, wave) for wave in waves]
    traced, other = (
        {name: torch.cat([tensor] * batch) for name, tensor in sample.items() if _takes(model, name)}
        for batch, sample in zip((2, 3), samples, strict=True)
    )
    return traced, other


def _noise(*shape: int) -> Any:
    return np.random.default_rng(0).random(shape, np.float32)


def _text_example(model: Any, batch: int, length: int) -> Feed:
    ids = torch.from_numpy(_noise(batch, length) * model.config.vocab_size).long()
    if isinstance(end := getattr(model.config, "eos_token_id", None), int) and end < model.config.vocab_size:
        # Some classifiers read the last such token, and need as many in every row.
        ids[ids == end] = int(end == 0)
        ids[:, -1] = end
    mask = torch.ones_like(ids)
    mask[1:, length // 2 + 1 :] = 0
    example = {"input_ids": ids, "attention_mask": mask}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        example["token_type_ids"] = torch.zeros_like(ids)
    return {name: tensor for name, tensor in example.items() if _takes(model, name)}


def _image_example(model: Any, preprocessor: hub.Source, height: int, width: int) -> Feed:
    from PIL import Image

    channels = getattr(model.config, "num_channels", 3)
    if has_preprocessor(preprocessor):
        image = Image.fromarray((255 * _noise(height, width, 3)).astype(np.uint8))
        return process_image(
            load_image_processor(preprocessor), image.convert("L" if channels == 1 else "RGB")
        )
    size = getattr(model.config, "image_size", None) or (height, width)
    return {"pixel_values": torch.from_numpy(_noise(1, channels, *np.broadcast_to(size, 2)))}


def _output_names(model: Any, example: Feed) -> list[str]:
    """The float outputs, without the hidden states that some heads hand on beside their results."""
    outputs = model(**example)
    names = [
        name for name, value in outputs.items() if isinstance(value, Tensor) and value.is_floating_point()
    ]
    results = [name for name in names if not name.endswith("hidden_state")]
    return names if model.base_model is model else results or names


def _dynamic_axes(traced: Feed, other: Feed) -> dict[str, dict[int, str]]:
    def axis_name(name: str, axis: int) -> str:
        if axis == 0:
            return "batch"
        if name.startswith("pixel"):
            return "width" if axis == traced[name].dim() - 1 else "height"
        return "sequence"

    return {
        name: {i: axis_name(name, i) for i, size in enumerate(tensor.shape) if size != other[name].shape[i]}
        for name, tensor in traced.items()
    }


def _export(model: Any, example: Feed, axes: dict[str, dict[int, str]], outputs: list[str]) -> Any:
    try:
        program: Any = torch.onnx.export(
            model, (), kwargs=example, dynamic_shapes=axes, output_names=outputs, dynamo=True, verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        raise error.__cause__ or error from None  # Its own message is a page of advice on filing a report.
    _name_nodes(program.model.graph)
    return program


def _name_nodes(graph: Any) -> None:
    """Names nodes after their modules, and drops the stack traces, which hold the user's own paths."""

    uses: Counter[str] = Counter()
    for node in graph.all_nodes():
        scopes = node.metadata_props.get(_SCOPES_KEY)
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
        # The last scope is the operation's own.
        module = literal_eval(scopes)[-2:-1] if scopes else []
        name = "/".join(["", *filter(None, "".join(module).split(".")), node.op_type])
        node.name = f"{name}_{uses[name]}" if uses[name] else name
        uses[name] += 1


def _check(path: Path, example: Feed, expected: Feed, source: hub.Source) -> None:
    """Tracing follows one way through the model, so the file must prove itself on other shapes."""
    with refusing(f"the ONNX export of '{source}' does not run", _ADVICE):
        found = runner(open_session(path), example)()
        for (name, wanted), actual in zip(expected.items(), found, strict=True):
            comparison = _C.compare(wanted, torch.from_numpy(actual), None)
            if comparison.non_finite or comparison.sqnr_db < _LEAST_SQNR_DB:
                raise _C.Error(
                    f"the ONNX export of '{source}' differs from the model: "
                    f"'{name}' has an SQNR of {comparison.sqnr_db:.1f} dB. {_ADVICE}"
                )
