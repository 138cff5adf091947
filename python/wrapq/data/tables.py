"""The texts in one column of a CSV or TSV file, as people and spreadsheets save them."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from wrapq import _C

Row = list[str]

_DELIMITERS = "\t;,"
# The lines from which the layout is learned.
_SAMPLE_LINES = 200
_MOST_TITLE_ROWS = 10
_MOST_HEADER_WORDS = 3


@dataclass
class _Layout:
    delimiter: str
    width: int
    column: int
    # Titles and the header, without empty rows.
    rows_above: int


def table_texts(lines: Iterator[str], name: str, column: str | None) -> Iterator[str]:
    """`column` is a header or a number from 1. Without it: the column "text", else the only one of sentences."""
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    tables = {mark: [row for _, row in _rows(sample, mark, name)] for mark in _DELIMITERS}
    if not any(tables.values()):
        return
    layout = _layout_by_header(tables, column or "text") or _layout_by_content(tables, name, column)
    rows = _rows(itertools.chain(sample, lines), layout.delimiter, name)
    for number, row in itertools.islice(rows, layout.rows_above, None):
        if layout.width == 1:
            row = [layout.delimiter.join(row)]
        if any(cell.strip() for cell in row[layout.width :]):
            raise _C.Error(
                f"'{name}', line {number}: there are {len(row)} cells, and the table has {layout.width} "
                f"columns. Put quotes around text that holds {layout.delimiter!r}."
            )
        if text := _cell(row, layout.column):
            yield text


def _rows(lines: Iterable[str], delimiter: str, name: str) -> Iterator[tuple[int, Row]]:
    """The rows that are not empty, each with its line's number."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            # The first line may be Excel's note of the delimiter.
            is_note = reader.line_num == 1 and delimiter.join(row).startswith("sep=")
            if not is_note and any(cell.strip(f" {_DELIMITERS}") for cell in row):
                yield reader.line_num, row
    except csv.Error as error:
        raise _C.Error(f"'{name}', line {reader.line_num}: {error}. Check the quotes before it.") from None


def _cell(row: Row, column: int) -> str:
    return row[column].strip() if column < len(row) else ""


def _layout_by_header(tables: dict[str, list[Row]], header: str) -> _Layout | None:
    if header.isdecimal():
        return None
    wanted = header.strip().casefold()
    found = [
        _Layout(delimiter, len(row), column, index + 1)
        for delimiter, rows in tables.items()
        for index, row in enumerate(rows[: _MOST_TITLE_ROWS + 1])
        for column, cell in enumerate(row)
        if cell.strip().casefold() == wanted
    ]
    return min(found, key=lambda layout: (-layout.width, layout.rows_above), default=None)


def _layout_by_content(tables: dict[str, list[Row]], name: str, column: str | None) -> _Layout:
    delimiter = max(tables, key=lambda mark: _regularity(tables[mark]))
    rows = tables[delimiter]
    width = _usual_width(rows) if _regularity(rows) else 1
    if width == 1:
        delimiter, rows = "\t", tables["\t"]
    is_title = [width > 1 and sum(bool(cell.strip()) for cell in row) < 2 for row in rows]
    titles = is_title.index(False) if False in is_title[: _MOST_TITLE_ROWS + 1] else 0
    rows = rows[titles:]
    index = _text_column(rows, width, name, column)
    return _Layout(delimiter, width, index, titles + _has_header(rows, index))


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _regularity(rows: list[Row]) -> float:
    """The share of the rows that split into the usual number of cells, or 0 if they form no table."""
    width = _usual_width(rows)
    body = list(itertools.dropwhile(lambda row: len(row) < width, rows))
    share = sum(len(row) == width for row in body) / max(len(body), 1)
    return share if width > 1 and share >= 0.8 else 0


def _text_column(rows: list[Row], width: int, name: str, column: str | None) -> int:
    first_row = ", ".join(f"'{cell.strip()[:24]}'" for cell in rows[0][:12])
    if column is not None:
        if column.isdecimal() and 1 <= int(column) <= width:
            return int(column) - 1
        raise _C.Error(f"'{name}' has no column '{column}'. Its {width} columns begin with {first_row}.")
    prose = [i for i in range(width) if 2 * sum(_is_prose(_cell(row, i)) for row in rows) >= len(rows)]
    if width == 1 or len(prose) == 1:
        return prose[0] if prose else 0
    raise _C.Error(
        f"'{name}': which of the columns {first_row} is the text? Give --column its header or its number."
    )


def _is_prose(cell: str) -> bool:
    """Several words, or wide characters, whose scripts put no space between words."""
    is_wide = any(unicodedata.east_asian_width(character) == "W" for character in cell)
    return (is_wide or len(cell.split()) > 1) and any(character.isalpha() for character in cell)


def _has_header(rows: list[Row], column: int) -> bool:
    """A header is a few words with no number beside them, above a row that has one or above sentences."""
    if len(rows) < 2 or _has_number(rows[0]) or len(_cell(rows[0], column).split()) > _MOST_HEADER_WORDS:
        return False
    return _has_number(rows[1]) or (
        not _is_prose(_cell(rows[0], column)) and _is_prose(_cell(rows[1], column))
    )


def _has_number(row: Row) -> bool:
    return any(re.fullmatch(r"[-+]?\d[\d.,]*", cell.strip()) for cell in row)
