"""How Transformers.js is told to load a model: its task, and a snippet for the README."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_TEXT = '"Once upon a time"'
_IMAGE = '"image.png"'
_AUDIO = '"audio.wav"'
# By the end of the class's name in transformers.
_TASKS = {
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForMaskedLM": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForSemanticSegmentation": "image-segmentation",
    "ForDepthEstimation": "depth-estimation",
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "VisionEncoderDecoderModel": "image-to-text",
}
_ARGUMENTS = {
    "text-generation": _TEXT,
    "text2text-generation": _TEXT,
    "text-classification": _TEXT,
    "token-classification": _TEXT,
    "fill-mask": "`Paris is the ${pipe.tokenizer.mask_token} of France.`",
    "question-answering": '"Where do I live?", "I live in Paris."',
    "feature-extraction": f'{_TEXT}, {{ pooling: "mean", normalize: true }}',
    "image-classification": _IMAGE,
    "image-feature-extraction": _IMAGE,
    "image-segmentation": _IMAGE,
    "image-to-text": _IMAGE,
    "object-detection": _IMAGE,
    "depth-estimation": _IMAGE,
    "audio-classification": _AUDIO,
    "automatic-speech-recognition": _AUDIO,
}


def _architecture(settings: Mapping[str, Any]) -> str:
    names = settings.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def generates(settings: Mapping[str, Any]) -> bool:
    """Whether Transformers.js needs a decoder with a cache. An encoder-decoder under another head is one file."""
    name = _architecture(settings)
    if name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        return True
    return bool(settings.get("is_encoder_decoder")) and "For" not in name


def task_of(settings: Mapping[str, Any]) -> str | None:
    """The pipeline's name, which optimum shares. None if the configuration does not tell."""
    name = _architecture(settings)
    task = next((task for ending, task in _TASKS.items() if name.endswith(ending)), None)
    hears = "num_mel_bins" in settings or "conv_stride" in settings
    if task is not None:
        return "audio-classification" if hears and task == "text-classification" else task
    if "vision_config" in settings:
        return None
    if name.endswith("ForConditionalGeneration"):
        return "automatic-speech-recognition" if hears else "text2text-generation"
    if "For" in name or hears or generates(settings):
        return None
    if "num_channels" in settings:
        return "image-feature-extraction"
    return "feature-extraction" if "vocab_size" in settings else None


def snippet(name: str, settings: Mapping[str, Any], modes: Sequence[str]) -> str:
    """A README's section. `modes` are those that every source has."""
    # The default in a browser.
    options = f'{{ dtype: "{"q8" if "q8" in modes else modes[0]}" }}'
    if (task := task_of(settings)) is None:
        imported = "AutoModel"
        lines = [f"const model = await AutoModel.from_pretrained({json.dumps(name)}, {options});"]
    else:
        imported = "pipeline"
        lines = [
            f'const pipe = await pipeline("{task}", {json.dumps(name)}, {options});',
            f"const output = await pipe({_ARGUMENTS[task]});",
        ]
    return "\n".join(
        [
            "## Usage with Transformers.js",
            "",
            "```js",
            f'import {{ {imported} }} from "@huggingface/transformers";',
            "",
            *lines,
            "```",
            "",
            f"`dtype` is one of: {', '.join(f'`{mode}`' for mode in modes)}.",
        ]
    )
