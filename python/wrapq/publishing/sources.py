"""Finds the float ONNX files of a folder or a Hugging Face model, and exports one if there is none."""

import shlex
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import wrapq
from wrapq import hub
from wrapq.publishing.conversion import Source
from wrapq.publishing.outline import outline_of
from wrapq.publishing.usage import generates, task_of

# Where Transformers.js looks for a model that is one file.
EXPORTED_NAME = "model.onnx"


def variant_name(source: str, mode: str) -> str:
    return f"{PurePosixPath(source).stem}_{wrapq.VARIANT_SUFFIXES[mode]}.onnx"


def onnx_names(model: str) -> list[str]:
    """The ONNX files at the top of a folder or repository, or else those in its folder `onnx`."""
    paths = [PurePosixPath(name) for name in hub.file_names(model) if hub.is_onnx_name(name)]
    # macOS leaves a hidden twin beside each file that it copies.
    visible = [path for path in paths if not path.name.startswith(".")]
    top, below = ([str(path) for path in visible if str(path.parent) == folder] for folder in (".", "onnx"))
    return sorted(top or below)


def settings_of(model: hub.Source) -> dict[str, Any]:
    """Its config.json, or nothing."""
    files = hub.files_among(model, ["config.json"])
    return hub.settings_in(files["config.json"]) if files else {}


def read_sources(model: str, names: list[str]) -> list[Source]:
    """A file that is named as a variant of another is neither read nor downloaded."""
    origins = {variant_name(name, mode): name for name in names for mode in wrapq.VARIANT_SUFFIXES}
    sources = []
    for name in names:
        source = Source(PurePosixPath(name).name)
        if source.name in origins:
            source.skipped = f"it is a variant of {PurePosixPath(origins[source.name]).name}"
        else:
            _read(source, model, name)
        sources.append(source)
    return sources


def _read(source: Source, model: str, name: str) -> None:
    try:
        source.outline = outline_of(hub.onnx_file(model, name))
        source.skipped = source.outline.reduced
    except wrapq.Error as error:
        source.reason = str(error)


def export_source(model: str, settings: Mapping[str, Any], folder: Path) -> Source:
    """Whatever its configuration rules out is refused before the weights are downloaded."""
    if not settings:
        raise wrapq.Error(f"'{model}' holds no .onnx file, and no config.json of a model to export.")
    if not hub.has_weights(model):
        raise _needs_optimum(model, settings, f"'{model}' holds neither ONNX files nor safetensors weights.")
    file = folder / EXPORTED_NAME
    # Transformers.js loads a model that also sees images from several files.
    if hub.is_known_decoder(model) and "vision_config" not in settings:
        wrapq.export_onnx(wrapq.QuantTextModel.from_pretrained(model), file)
    elif generates(settings):
        problem = (
            f"'{model}' holds no ONNX file, and is neither an encoder nor a decoder that wrapq implements."
        )
        raise _needs_optimum(model, settings, problem)
    else:
        try:
            wrapq.export_pretrained(model, file)
        except wrapq.Error as error:
            raise _needs_optimum(model, settings, str(error)) from error
    return Source(file.name, outline_of(file))


def _needs_optimum(model: str, settings: Mapping[str, Any], problem: str) -> wrapq.Error:
    command = ["optimum-cli", "export", "onnx", "--model", model]
    if (task := task_of(settings)) is not None:
        command += ["--task", f"{task}-with-past" if generates(settings) else task]
    return wrapq.Error(f"{problem} Run `{shlex.join(command)} exported`, and give the folder that it writes.")
