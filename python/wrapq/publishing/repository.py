"""The files that Transformers.js reads beside the folder `onnx`, and a README."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import wrapq
from wrapq import hub
from wrapq.data.processors import COMPANION_FILES, load_tokenizer
from wrapq.staging import staged

ONNX_FOLDER = "onnx"
README = "README.md"
_CONFIG = "config.json"
_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_OWN_KEY = "transformers.js_config"
_FRONT_MATTER = "---\nlibrary_name: transformers.js\n---\n\n"


class Repository:
    """What `folder` gets from `model`. All of it is read at once, so that bad files are refused early."""

    def __init__(self, model: str, folder: Path) -> None:
        self.folder = folder
        found = {
            name: file for name, file in hub.files_among(model, COMPANION_FILES).items() if "/" not in name
        }
        self.inputs = list(found.values())
        self._in_place = {name for name, file in found.items() if is_same_file(file, folder / name)}
        self._contents = {name: hub.contents_of(model, file) for name, file in found.items()}
        # Transformers.js reads no older format.
        if _TOKENIZER not in found and _TOKENIZER_CONFIG in found:
            self._convert_tokenizer(model)

    def outputs(self) -> list[Path]:
        names = [name for name in self._contents if name not in self._in_place]
        if not (self.folder / README).exists():
            names.append(README)
        return [self.folder / name for name in names]

    def write(self, settings: Mapping[str, Any], usage: str | None) -> list[Path]:
        """Call it once the ONNX files are there. A README that exists is its author's, and stays."""
        contents = self._contents | self._changed_config(settings)
        if usage is not None:
            contents[README] = f"{_FRONT_MATTER}{usage}\n".encode()
        files = [file for file in self.outputs() if file.name in contents]
        for file in files:
            with staged(file) as draft:
                draft.write_bytes(contents[file.name])
        return files

    def _convert_tokenizer(self, model: str) -> None:
        try:
            self._contents[_TOKENIZER] = load_tokenizer(model).tokenizer.to_str().encode()
        except wrapq.Error as error:
            warnings.warn(
                f"Transformers.js needs a {_TOKENIZER}, and none could be made: {error}", stacklevel=1
            )

    def _changed_config(self, settings: Mapping[str, Any]) -> dict[str, bytes]:
        """The loader learns from config.json which files have external data, and the type of their cache."""
        if _CONFIG not in self._contents:
            warnings.warn(f"Transformers.js needs a {_CONFIG}, and the model has none.", stacklevel=1)
            return {}
        before = settings[_OWN_KEY] if isinstance(settings.get(_OWN_KEY), dict) else {}
        # A cache keeps the float model's type in every variant.
        after = {
            key: before[key] for key in before if key not in ("kv_cache_dtype", "use_external_data_format")
        }
        models = sorted((self.folder / ONNX_FOLDER).glob("*.onnx"))
        names = [file.name for file in (self.folder / ONNX_FOLDER).glob("*.onnx_data*")]
        chunks = {file.name: sum(name.startswith(f"{file.name}_data") for name in names) for file in models}
        if any(chunks.values()):
            after["use_external_data_format"] = {name: count for name, count in chunks.items() if count}
        if after == before:
            return {}
        if _CONFIG in self._in_place:
            warnings.warn(
                f"{_CONFIG} is an input, so it was not changed. Set its '{_OWN_KEY}' to {json.dumps(after)}.",
                stacklevel=1,
            )
        return {_CONFIG: f"{json.dumps({**settings, _OWN_KEY: after}, indent=2)}\n".encode()}


def is_same_file(first: Path, second: Path) -> bool:
    return second.exists() and first.samefile(second)
