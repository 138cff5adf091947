"""Checkpoints for vLLM and transformers."""

import json
import os
import warnings
from pathlib import Path

from torch import nn

from wrapq import _C, hub
from wrapq.data.processors import COMPANION_FILES
from wrapq.shells.text_model import QuantTextModel
from wrapq.staging import staged
from wrapq.views import as_model, transformers_decoder


def export_checkpoint(model: nn.Module, folder: str | os.PathLike[str]) -> list[Path]:
    """Writes a language model that was quantized for the target "compressed-tensors", and returns the files.

    A model that came from a name or a folder brings its tokenizer and its generation settings along.
    """
    view = as_model(model)
    decoder = transformers_decoder(model) or model
    if not isinstance(view, _C.DecoderModel) or not isinstance(decoder, QuantTextModel):
        raise _C.Error(
            f"export_checkpoint: a {type(model).__name__} is no language model that wrapq implements."
        )
    companions = {} if decoder.origin.source is None else _companions(decoder.origin.source)
    # C++ replaces only its own result, so these are an earlier model's.
    earlier = _companion_files(folder) if Path(folder, "config.json").exists() else {}
    files = _C.export_checkpoint(view, folder, json.dumps(decoder.origin.settings))
    for name, contents in companions.items():
        files.append(Path(folder, name))
        with staged(files[-1]) as draft:
            draft.write_bytes(contents)
    for name in earlier.keys() - companions.keys():
        earlier[name].unlink()
    return files


def _companion_files(source: hub.Source) -> dict[str, Path]:
    found = hub.files_among(source, COMPANION_FILES)
    return {name: file for name, file in found.items() if "/" not in name and name != "config.json"}


def _companions(source: hub.Source) -> dict[str, bytes]:
    try:
        files = _companion_files(source)
    except _C.Error:
        warnings.warn(f"'{source}' cannot be reached any more, so no tokenizer was copied.", stacklevel=3)
        return {}
    return {name: hub.contents_of(source, file) for name, file in files.items()}
