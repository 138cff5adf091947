"""Checkpoints for vLLM and transformers."""

import json
import os
from pathlib import Path

from torch import nn

from wrapq import _C, hub
from wrapq.data.processors import PROCESSOR_FILES
from wrapq.shells.text_model import QuantTextModel
from wrapq.staging import staged
from wrapq.views import as_model, transformers_decoder

_COMPANIONS = (*PROCESSOR_FILES, "generation_config.json", "chat_template.*")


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
    companions = _companions(decoder.origin.source)
    files = _C.export_checkpoint(view, folder, json.dumps(decoder.origin.settings))
    for name, contents in companions.items():
        files.append(Path(folder, name))
        with staged(files[-1]) as draft:
            draft.write_bytes(contents)
    return files


def _companions(source: hub.Source | None) -> dict[str, bytes]:
    found = {} if source is None else hub.files_among(source, _COMPANIONS)
    return {
        name: hub.contents_of(file)
        for name, file in found.items()
        if "/" not in name and name != "config.json"
    }
