"""Images and audio, prepared as the model's preprocessor says."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wrapq import _C, hub
from wrapq.data.inputs import Feed, GraphInput, fixed_size
from wrapq.data.processors import load_feature_extractor, load_image_processor
from wrapq.foreign import refusing

# Attention's memory grows with the square of a clip's length, and speech models take no more at once.
_MOST_CLIP_SECONDS = 30


def image_reader(preprocessor: hub.Source, inputs: Sequence[GraphInput]) -> Callable[[Path], Feed]:
    processor = load_image_processor(preprocessor)
    pixels = next((wanted for wanted in inputs if len(wanted.shape or ()) == 4), inputs[0])
    has_channels_last = fixed_size(pixels, 3) in (1, 3) and fixed_size(pixels, 1) not in (1, 3)
    is_grey = fixed_size(pixels, 3 if has_channels_last else 1) == 1

    def read(file: Path) -> Feed:
        with refusing(f"cannot read the image '{file}'", "Remove it from the folder."):
            image = _open_image(file, "L" if is_grey else "RGB")
        with refusing(f"the preprocessor cannot take '{file}'"):
            feed = process_image(processor, image)
        if has_channels_last:
            feed["pixel_values"] = feed["pixel_values"].movedim(1, -1).contiguous()
        return feed | _whole_masks(feed, inputs)

    return read


def audio_reader(preprocessor: hub.Source, inputs: Sequence[GraphInput]) -> Callable[[Path], Feed]:
    import soundfile
    import soxr

    extractor = load_feature_extractor(preprocessor)
    wants_mask = any(wanted.name == "attention_mask" for wanted in inputs)

    def read(file: Path) -> Feed:
        with (
            refusing(f"cannot read the audio file '{file}'", "Remove it from the folder."),
            soundfile.SoundFile(file) as sound,
        ):
            channels = sound.read(_MOST_CLIP_SECONDS * sound.samplerate, "float32", always_2d=True)
        if len(channels) == 0:
            return {"audio": torch.empty(0)}
        with refusing(f"the feature extractor cannot take '{file}'"):
            wave = soxr.resample(channels.mean(axis=1), sound.samplerate, extractor.sampling_rate)
            return process_audio(extractor, wave, **{"return_attention_mask": True} if wants_mask else {})

    return read


def process_image(processor: Any, image: Any) -> Feed:
    return _tensors(processor(images=image, return_tensors="pt"), "pixel_values")


def process_audio(extractor: Any, wave: Any, **options: Any) -> Feed:
    features = extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt", **options)
    return _tensors(features, extractor.model_input_names[0])


def _tensors(features: Any, main: str) -> Feed:
    """With the main one first, since a model with one input gets the first."""
    if main not in features:
        raise _C.Error(f"the preprocessor gives {list(features)}, and no '{main}'. Give .npz batches.")
    return {main: features[main]} | {
        key: value for key, value in features.items() if isinstance(value, Tensor)
    }


def _open_image(file: Path, mode: str) -> Any:
    from PIL import Image, ImageOps

    with Image.open(file) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # Converting 16 bits would clip them, and leave the image white.
        image = image.convert("I").point(lambda level: level / 257)
    # Pillow warns when a palette with transparency goes straight to RGB.
    return (image.convert("RGBA") if image.mode == "P" else image).convert(mode)


def _whole_masks(feed: Feed, inputs: Sequence[GraphInput]) -> Feed:
    """Some exporters fix a mask's size, which the model then scales. Without padding it is ones at any size."""
    return {
        wanted.name: torch.ones(1, *sizes)
        for wanted in inputs
        if wanted.name == "pixel_mask"
        and wanted.name in feed
        and feed[wanted.name].all()
        and len(sizes := [size for axis in (1, 2) if (size := fixed_size(wanted, axis))]) == 2
    }
