"""The text in a plain, JSON Lines, CSV or TSV file."""

from collections.abc import Generator
from pathlib import Path

from wrapq import _C
from wrapq.data.json_lines import json_texts
from wrapq.data.tables import table_texts

# A file may be one endless line. This is far more than a window of tokens.
_MOST_LINE_CHARACTERS = 1 << 14
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")


def read_texts(path: Path, column: str | None = None) -> Generator[str, None, None]:
    """The file's lines or records, read on demand, each with a line's ending. A very long line comes in pieces."""
    kind = path.suffix.lower()
    try:
        with path.open(encoding="utf-8-sig") as file:
            if kind in _JSON_LINES:
                pieces = (f"{text}\n" for text in json_texts(file, str(path), column))
            elif kind in _TABLES:
                pieces = (f"{text}\n" for text in table_texts(file, str(path), column))
            else:
                pieces = (line for line in iter(lambda: file.readline(_MOST_LINE_CHARACTERS), ""))
            for piece in pieces:
                if "\0" in piece:
                    raise UnicodeError
                yield piece.encode().decode()  # JSON can spell half of a surrogate pair, which is no text.
    except UnicodeError:
        raise _C.Error(f"'{path}' is not UTF-8 text. Save it as UTF-8 text, JSON Lines or CSV.") from None


def has_columns(path: Path) -> bool:
    return path.suffix.lower() in _JSON_LINES + _TABLES
