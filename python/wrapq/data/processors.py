"""Loads a model's tokenizer, image processor or feature extractor. None of the model's own code is run."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from wrapq import _C, hub
from wrapq.containment import check_contained
from wrapq.foreign import quiet_transformers, refusing

_VOCABULARIES = ("vocab.txt", "vocab.json", "*.model", "*.spm")
_TOKENIZER_SETTINGS = ("config.json", "tokenizer_config.json", "*tokens*.json", "merges.txt")
_PREPROCESSORS = ("preprocessor_config.json", "processor_config.json")
# The keys that bound a sequence, in a model's settings or its tokenizer's.
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "model_max_length")

# All that this module may read.
PROCESSOR_FILES = ("tokenizer.json", *_VOCABULARIES, *_TOKENIZER_SETTINGS, *_PREPROCESSORS)
# What a quantized model takes along from the float one.
COMPANION_FILES = (*PROCESSOR_FILES, "generation_config.json", "chat_template.*", "normalizer.json")


class TextCoder(NamedTuple):
    """A `tokenizers.Tokenizer` that neither pads nor truncates, and the token that it would pad with."""

    tokenizer: Any
    pad_id: int


def load_tokenizer(source: hub.Source) -> TextCoder:
    """`tokenizer.json` is read without transformers, which is slow to import. The older formats need it."""
    from tokenizers import Tokenizer

    file = Path(source) if Path(source).is_file() else _first_among(source, "tokenizer.json")
    if file is not None:
        with refusing(f"'{file}' is not a tokenizer.json", "Download it again."):
            tokenizer = Tokenizer.from_file(str(file))
    elif (vocabulary := _first_among(source, *_VOCABULARIES)) is not None:
        hub.files_among(source, _TOKENIZER_SETTINGS)
        loaded = _from_pretrained("AutoTokenizer", vocabulary.parent, "tokenizer")
        with refusing(f"the tokenizer in '{source}' has no form as tokenizer.json", "Give .npz batches."):
            tokenizer = loaded.backend_tokenizer
    else:
        raise _C.Error(
            f"'{Path(source, 'tokenizer.json')}' is missing, and text needs the model's tokenizer. "
            "Name one with --tokenizer, or give .npz batches of token ids."
        )
    coder = TextCoder(tokenizer, _pad_id(tokenizer))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return coder


def most_positions(source: hub.Source) -> int:
    """The longest sequence that the settings in `source` allow."""
    names = ("config.json", "tokenizer_config.json")
    files = {} if Path(source).is_file() else hub.files_among(source, names)
    limits = [settings.get(key) for settings in map(hub.settings_in, files.values()) for key in _LENGTH_KEYS]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=sys.maxsize)


def has_preprocessor(source: hub.Source) -> bool:
    return _find_preprocessor(source) is not None


def load_image_processor(source: hub.Source) -> Any:
    # Pillow's resizing, so that the ranges do not depend on whether torchvision is installed.
    return _from_pretrained("AutoImageProcessor", _preprocessor_in(source), "image processor", backend="pil")


def load_feature_extractor(source: hub.Source) -> Any:
    return _from_pretrained("AutoFeatureExtractor", _preprocessor_in(source), "feature extractor for audio")


def _first_among(source: hub.Source, *patterns: str) -> Path | None:
    return next(iter(hub.files_among(source, patterns).values()), None)


def _find_preprocessor(source: hub.Source) -> Path | None:
    """The folder where there is one, since older files leave their class to the `config.json` beside them."""
    if (file := Path(source)).is_file():
        return file.parent if file.name in _PREPROCESSORS else file
    found = hub.files_among(source, [*_PREPROCESSORS, "config.json"])
    # timm keeps its preprocessing in config.json.
    if any(name in _PREPROCESSORS or "pretrained_cfg" in hub.settings_in(own) for name, own in found.items()):
        return next(iter(found.values())).parent
    return None


def _preprocessor_in(source: hub.Source) -> Path:
    if (found := _find_preprocessor(source)) is None:
        raise _C.Error(
            f"'{Path(source, _PREPROCESSORS[0])}' is missing, and images and audio need the model's "
            "preprocessor. Name one with --preprocessor, or give .npz batches."
        )
    return found


def _from_pretrained(auto_class: str, path: Path, kind: str, **options: Any) -> Any:
    import transformers

    check_contained(path)
    with quiet_transformers(), refusing(f"'{path}' holds no {kind} that transformers can load"):
        return getattr(transformers, auto_class).from_pretrained(
            str(path), trust_remote_code=False, **options
        )


def _pad_id(tokenizer: Any) -> int:
    """Models that count positions from the ids, like RoBERTa, need the true one."""
    if tokenizer.padding:
        return int(tokenizer.padding["pad_id"])
    added = tokenizer.get_added_tokens_decoder().items()
    return next((int(i) for i, token in added if token.content.strip("<[|]>").lower() == "pad"), 0)
