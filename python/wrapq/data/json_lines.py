"""The texts in a JSON Lines file."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from wrapq import _C


def json_texts(lines: Iterable[str], name: str, field: str | None) -> Iterator[str]:
    """Each line is a string or an object. Its text is in `field`, else in "text", else in its only string."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"'{name}', line {number}"
        record = _parse(line, place)
        if isinstance(record, dict):
            field = field or _text_field(record, place)
            if field not in record:
                raise _C.Error(f"{place}: there is no field '{field}', only {_listed(record)}.")
            record = record[field]
        if not isinstance(record, str | None):
            raise _C.Error(f"{place}: expected text, but found a value of type {type(record).__name__}.")
        if record and record.strip():
            yield record.strip()


def _parse(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise _C.Error(
            f"{place} is not JSON ({reason}). JSON Lines has one whole value on each line."
        ) from None


def _text_field(record: dict[str, Any], place: str) -> str:
    named = [key for key in record if key.strip().lower() == "text"]
    strings = [key for key, value in record.items() if isinstance(value, str)]
    # Beside a list or an object, such as a chat's messages, a lone string is likely an id.
    is_flat = not any(isinstance(value, list | dict) for value in record.values())
    if named or (len(strings) == 1 and is_flat):
        return (named or strings)[0]
    raise _C.Error(f"{place}: which of the fields {_listed(record)} is the text? Name it with --column.")


def _listed(record: dict[str, Any]) -> str:
    return ", ".join(f"'{key}'" for key in list(record)[:12])
