"""Finds a Hugging Face model's files: in a folder, or on the Hub, from which only they are downloaded."""

import json
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from wrapq import _C
from wrapq.foreign import refusing

Source = str | os.PathLike[str]

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MAX_CONFIG_BYTES = 64 << 20
_MAX_TOKENIZER_BYTES = 1 << 30
# These have a head that `QuantTextModel` lacks.
_OTHER_HEADS = ("Classification", "QuestionAnswering")
# Where repositories keep the float model, beside any number of quantized ones.
_USUAL_ONNX_FILES = ("model.onnx", "onnx/model.onnx")
_MOST_FILES_NAMED = 12


def text_config(source: Source) -> _C.TextConfig:
    """The model's configuration, read without downloading its weights."""
    return _C.TextConfig.from_json(_text_of(_model_file(source, "config.json")))


def is_known_decoder(source: Source) -> bool:
    """Whether `QuantTextModel` implements the model."""
    if "config.json" not in file_names(source):
        return False
    file = _model_file(source, "config.json")
    if _other_head(file) is not None:
        return False
    try:
        _C.TextConfig.from_json(_text_of(file))
    except _C.Error:
        return False
    return True


def _other_head(config: Path) -> str | None:
    classes = settings_in(config).get("architectures")
    names = map(str, classes if isinstance(classes, list) else [])
    return next((name for name in names if name.endswith(_OTHER_HEADS)), None)


def has_weights(source: Source) -> bool:
    return not {_WEIGHTS, _INDEX}.isdisjoint(file_names(source))


def weights_folder(source: Source) -> Path:
    """The folder that holds a known decoder's `config.json` and safetensors files."""
    text_config(source)  # A model that cannot be read is refused before gigabytes are downloaded.
    if kind := _other_head(_model_file(source, "config.json")):
        raise _C.Error(
            f"'{source}' is a {kind}, whose head would be lost. Load it in transformers, and give that."
        )
    return checkpoint_folder(source)


def checkpoint_folder(source: Source) -> Path:
    """The same for any model."""
    _model_file(source, "config.json")
    if _WEIGHTS in (present := file_names(source)) or _INDEX not in present:
        return _model_file(source, _WEIGHTS).parent
    index = _model_file(source, _INDEX)
    shards = settings_in(index).get("weight_map")
    for shard in set(map(str, shards.values())) if isinstance(shards, dict) else ():
        if not shard.endswith(".safetensors"):
            raise _C.Error(f"'{index}' names '{shard}', and wrapq reads only safetensors files.")
        if shard in present:
            _model_file(source, shard)
        _C.file_beside(index, shard)
    return index.parent


def tokenizer_file(source: Source) -> Path:
    """Where the model's `tokenizer.json` is, if it has one."""
    return _model_file(source, "tokenizer.json")


def files_among(source: Source, patterns: Iterable[str]) -> dict[str, Path]:
    """The model's files that match a pattern, by name. They lie together as in the repository."""
    wanted = list(patterns)
    names = [name for name in file_names(source) if any(fnmatchcase(name, glob) for glob in wanted)]
    return {name: _model_file(source, name) for name in names}


def onnx_file(source: Source, name: str | None = None) -> Path:
    """The model's ONNX file, with its external data beside it. `name` chooses among several."""
    present = file_names(source)
    choices = [file for file in present if is_onnx_name(file)]
    if not choices:
        raise _C.Error(
            f"'{source}' holds neither {_WEIGHTS} nor an ONNX file. Pickled weights, such as "
            "pytorch_model.bin, are not read: save the model with transformers' save_pretrained."
        )
    if name is None:
        name = choices[0] if len(choices) == 1 else next((f for f in _USUAL_ONNX_FILES if f in choices), None)
    if name is None or name not in choices:
        listed = ", ".join(f"'{file}'" for file in sorted(choices, key=len)[:_MOST_FILES_NAMED])
        problem = "has several ONNX files" if name is None else f"has no ONNX file '{name}'"
        raise _C.Error(f"'{source}' {problem}. Give --onnx-file one of them, such as {listed}.")
    file = _model_file(source, name)
    if _own_folder(source) is None:
        for location in _external_data_of(file):
            if (data := str(PurePosixPath(name).parent / location)) in present:
                _model_file(source, data)
    return file


def _external_data_of(file: Path) -> set[str]:
    import onnx

    with refusing(f"'{file}' is not an ONNX model", "Download it again."):
        pending: list[Any] = [onnx.load(file, format="protobuf", load_external_data=False)]
    locations: set[str] = set()
    # Tensors can be anywhere: in subgraphs, attributes and functions.
    while pending:
        if isinstance(message := pending.pop(), onnx.TensorProto):
            locations |= {entry.value for entry in message.external_data if entry.key == "location"}
            continue
        for field, value in message.ListFields():
            if field.message_type is not None:
                pending.extend([value] if hasattr(value, "ListFields") else value)
    return locations


def is_onnx_name(source: Source) -> bool:
    return Path(source).suffix.lower() == ".onnx"


def home_of(file: Path) -> Path:
    """The folder with an ONNX file's tokenizer and preprocessor. On the Hub they lie above the folder `onnx`."""
    folder = file.absolute().parent
    has_own = any(folder.glob("*config.json")) or (folder / "tokenizer.json").exists()
    return folder.parent if folder.name == "onnx" and not has_own else folder


def settings_in(file: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        settings = json.loads(_text_of(file))
    except (json.JSONDecodeError, RecursionError) as error:
        raise _C.Error(f"'{file}' is not JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise _C.Error(f"'{file}' holds no JSON object of settings.")
    return settings


def contents_of(source: Source, file: Path) -> bytes:
    """One of a model's files, to be copied. A link that leads out of its folder is refused, lest that be published."""
    # The Hub serves no links, so those in its cache are the client's own.
    if _own_folder(source) is not None:
        _C.file_beside(file.with_name("config.json"), file.name)
    return _C.read_text(file, _MAX_TOKENIZER_BYTES)


def file_names(source: Source) -> list[str]:
    """The names of the model's files, with those in its folder `onnx`."""
    folder = _own_folder(source)
    if folder is None:
        # Imported here, since it is slow to import and a folder does not need it.
        from huggingface_hub import list_repo_files, try_to_load_from_cache

        name = os.fspath(source)
        with _naming_hub_errors(name, "list of files"):
            try:
                return list(list_repo_files(name))
            except Exception:
                # A listing needs the network, and a model that was downloaded before must not.
                cached = (try_to_load_from_cache(name, file) for file in ("config.json", *_USUAL_ONNX_FILES))
                folder = next((home_of(Path(file)) for file in cached if isinstance(file, str)), None)
                if folder is None:
                    raise
    files = (*folder.iterdir(), *folder.glob("onnx/*"))
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_file())


def _text_of(file: Path) -> str:
    return _C.read_text(file, _MAX_CONFIG_BYTES).decode("utf-8-sig", errors="replace")


def _own_folder(source: Source) -> Path | None:
    """None for a name on the Hub."""
    name = os.fspath(source)
    path = Path(name)
    if name and path.is_dir():
        return path
    if is_onnx_name(path):
        raise _C.Error(f"'{name}' names an ONNX file, and this needs a Hugging Face name or folder.")
    if path.is_file():
        raise _C.Error(
            f"'{name}' is a file, and its name does not end in .onnx. "
            "Give an ONNX file, or the folder that holds config.json and the weights."
        )
    if not name or not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise _C.Error(f"there is no folder '{name}'. Give a Hugging Face name or folder.")
    return None


def _model_file(source: Source, file: str) -> Path:
    if (folder := _own_folder(source)) is not None:
        return folder / file
    from huggingface_hub import hf_hub_download

    with _naming_hub_errors(os.fspath(source), file):
        return Path(hf_hub_download(os.fspath(source), file))


def _naming_hub_errors(name: str, wanted: str) -> AbstractContextManager[None]:
    return refusing(f"'{name}' is no folder, and the Hugging Face Hub gave no {wanted} for it")
