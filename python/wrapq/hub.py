"""Finds a Hugging Face model's files: in a folder, or on the Hub, from which only they are downloaded."""

import os
from pathlib import Path

from wrapq import _C

Source = str | os.PathLike[str]

_WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"]
_MAX_CONFIG_BYTES = 16 << 20


def text_config(source: Source) -> _C.TextConfig:
    """The model's configuration, read without downloading its weights."""
    path = _folder_with(source, ["config.json"]) / "config.json"
    text = _C.read_text(path, _MAX_CONFIG_BYTES).decode("utf-8-sig", errors="replace")
    return _C.TextConfig.from_json(text)


def weights_folder(source: Source) -> Path:
    """The folder that holds `config.json` and the safetensors files."""
    text_config(source)  # A model that cannot be read is refused before gigabytes are downloaded.
    return _folder_with(source, ["config.json", *_WEIGHT_FILES])


def tokenizer_file(source: Source) -> Path:
    """Where the model's `tokenizer.json` is, if it has one."""
    return _folder_with(source, ["tokenizer.json"]) / "tokenizer.json"


def _folder_with(source: Source, patterns: list[str]) -> Path:
    name = os.fspath(source)
    path = Path(name)
    if name and path.is_dir():
        return path
    if path.suffix.lower() == ".onnx":
        raise _C.Error(f"'{name}': ONNX files are not supported yet. Give a Hugging Face name or folder.")
    if path.is_file():
        raise _C.Error(f"'{name}' is a file. Give the folder that holds config.json and the weights.")
    if not name or not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise _C.Error(f"there is no folder '{name}'. Give a Hugging Face name or folder.")
    return _download(name, patterns)


def _download(name: str, patterns: list[str]) -> Path:
    # Imported here, since it is slow to import and a folder does not need it.
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The Hub's errors, and those of the HTTP client under it, share no base.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise _C.Error(
            f"'{name}' is no folder, and could not be had from the Hugging Face Hub: {reason}"
        ) from error
