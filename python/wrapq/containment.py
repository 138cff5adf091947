"""Refuses settings that would send transformers or timm out of a model's folder, or keep them building for ever."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wrapq import _C, hub

_SETTINGS = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
# Each of these makes a loader open the file or the repository that it names.
_LOADED = {
    "checkpoint_path",
    "configuration_files",
    "fast_tokenizer_files",
    "gguf_file",
    "pretrained_cfg_overlay",
    "transformers_weights",
}
# These hold their data, or else a path to it.
_INLINE = {"merges", "vocab"}
_BACKBONES = {"architecture", "backbone"}
_REPOSITORY_PARTS = {"class_info_file", "repo_path"}
_DEPTHS = ("layers", "layer", "depth")
_MOST_LAYERS = 4096


def check_contained(path: Path) -> None:
    """`path` is a model's folder, or one file of settings."""
    files = [path] if path.is_file() else [path / name for name in _SETTINGS if (path / name).is_file()]
    for file in files:
        for key, value in _entries(hub.settings_in(file)):
            if key.endswith(_DEPTHS) and isinstance(value, int) and value > _MOST_LAYERS:
                raise _C.Error(f"'{file}' has \"{key}\": {value}, and the limit is {_MOST_LAYERS}.")
            if _leads_away(key, value):
                raise _C.Error(
                    f"'{file}' has \"{key}\": {value!r:.80}, and wrapq loads only the usual files of a model's "
                    "own folder. Remove that key."
                )


def is_quantized(settings: dict[str, Any]) -> bool:
    return any(key == "quantization_config" and value for key, value in _entries(settings))


def _entries(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield key, value
        # A classifier's labels are keys too.
        if isinstance(value, dict) and key not in ("label2id", *_INLINE):
            yield from _entries(value)


def _leads_away(key: str, value: Any) -> bool:
    if key in _LOADED or not isinstance(value, str):
        return key in _LOADED and bool(value)
    if key in _REPOSITORY_PARTS:
        return Path(value).is_absolute() or ".." in Path(value).parts
    return key in _INLINE or (key in _BACKBONES and not {":", "/"}.isdisjoint(value))
