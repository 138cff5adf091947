"""Reads data for a text model: plain text, JSON Lines, CSV or TSV, or `.npz` batches."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from torch import Tensor

from wrapq import _C, hub
from wrapq.data.arrays import read_batches
from wrapq.data.json_lines import json_texts
from wrapq.data.tables import table_texts
from wrapq.data.windows import token_windows

DEFAULT_SAMPLES = 16
_WINDOW_TOKENS = 512
_CHUNK_CHARACTERS = 4096
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")


def read_data(
    path: Path, model: hub.Source, samples: int | None = None, column: str | None = None
) -> list[dict[str, Tensor]]:
    """At most `samples` batches for `model`. By default that is 16 windows of a text, or every `.npz` file."""
    if not path.exists():
        raise _C.Error(f"there is no file or folder '{path}' to read data from.")
    if path.is_dir() or path.suffix.lower() == ".npz":
        _refuse_column(path, column)
        return read_batches(path, samples)
    length = min(_WINDOW_TOKENS, hub.text_config(model).max_positions)
    with closing(read_texts(path, column)) as texts:
        windows = token_windows(texts, hub.tokenizer_file(model), length, samples or DEFAULT_SAMPLES)
    if not windows:
        raise _C.Error(f"'{path}' holds no text to run the model on.")
    return [{"input_ids": ids} for ids in windows]


def read_texts(path: Path, column: str | None = None) -> Generator[str, None, None]:
    """The file's text, in pieces that are read on demand. Each record of a table becomes a line."""
    kind = path.suffix.lower()
    try:
        with path.open(encoding="utf-8-sig") as file:
            if kind in _JSON_LINES:
                pieces = (f"{text}\n" for text in json_texts(file, str(path), column))
            elif kind in _TABLES:
                pieces = (f"{text}\n" for text in table_texts(file, str(path), column))
            else:
                _refuse_column(path, column)
                pieces = (chunk for chunk in iter(lambda: file.read(_CHUNK_CHARACTERS), ""))
            for piece in pieces:
                if "\0" in piece:
                    raise UnicodeError
                yield piece.encode().decode()  # JSON can spell half of a surrogate pair, which is no text.
    except UnicodeError:
        raise _C.Error(f"'{path}' is not UTF-8 text. Save it as UTF-8 text, JSON Lines or CSV.") from None


def has_columns(path: Path) -> bool:
    return path.suffix.lower() in _JSON_LINES + _TABLES


def _refuse_column(path: Path, column: str | None) -> None:
    if column is not None:
        raise _C.Error(f"'{path}' has no columns: --column is for .jsonl, .csv and .tsv files.")
