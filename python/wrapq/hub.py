"""Finds a Hugging Face model's files: in a folder, or on the Hub, from which only they are downloaded."""

import os
from pathlib import Path

from wrapq import _C

Source = str | os.PathLike[str]

_WEIGHTS = "model.safetensors"
_SHARDS = ["model.safetensors.index.json", "model-*.safetensors"]
_MAX_CONFIG_BYTES = 16 << 20


def text_config(source: Source) -> _C.TextConfig:
    """The model's configuration, read without downloading its weights."""
    text = _C.read_text(_model_file(source, "config.json"), _MAX_CONFIG_BYTES)
    return _C.TextConfig.from_json(text.decode("utf-8-sig", errors="replace"))


def weights_folder(source: Source) -> Path:
    """The folder that holds `config.json` and the safetensors files."""
    text_config(source)  # A model that cannot be read is refused before gigabytes are downloaded.
    return _model_file(source, _WEIGHTS).parent


def tokenizer_file(source: Source) -> Path:
    """Where the model's `tokenizer.json` is, if it has one."""
    return _model_file(source, "tokenizer.json")


def _model_file(source: Source, file: str) -> Path:
    name = os.fspath(source)
    path = Path(name)
    if name and path.is_dir():
        return path / file
    if path.suffix.lower() == ".onnx":
        raise _C.Error(f"'{name}': ONNX files are not supported yet. Give a Hugging Face name or folder.")
    if path.is_file():
        raise _C.Error(f"'{name}' is a file. Give the folder that holds config.json and the weights.")
    if not name or not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise _C.Error(f"there is no folder '{name}'. Give a Hugging Face name or folder.")
    try:
        return _download(name, file)
    except Exception as error:  # The Hub's errors, and those of the HTTP client under it, share no base.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise _C.Error(
            f"'{name}' is no folder, and the Hugging Face Hub gave no {file} for it: {reason}"
        ) from error


def _download(name: str, file: str) -> Path:
    # Imported here, since it is slow to import and a folder does not need it.
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        return Path(hf_hub_download(name, file))
    except errors.EntryNotFoundError:
        if file != _WEIGHTS:
            raise
    return Path(snapshot_download(name, allow_patterns=_SHARDS)) / file
