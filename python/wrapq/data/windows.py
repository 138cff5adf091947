"""Cuts a text into windows of tokens."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wrapq import _C

# A first guess of the characters in a token. More is read if it falls short.
_CHARACTERS_PER_TOKEN = 5


def token_windows(pieces: Iterator[str], tokenizer_file: Path, length: int, count: int) -> list[Tensor]:
    """The first `count` windows, each [1, length] with the tokenizer's special tokens. The last may be short."""
    tokenizer = _load_tokenizer(tokenizer_file)
    room = max(1, length - tokenizer.num_special_tokens_to_add(False))
    # One window more, so that where the reading stopped cannot change a token that is used.
    wanted = (count + 1) * room
    text, characters = "", wanted * _CHARACTERS_PER_TOKEN
    while True:
        more = _take(pieces, characters)
        text += more
        encoding = tokenizer.encode(text.strip(), add_special_tokens=False)
        if len(encoding) >= wanted or len(more) < characters:
            break
        characters = len(text)
    if len(encoding) == 0:
        return []
    encoding.truncate(room)
    windows = [encoding, *encoding.overflowing][:count]
    return [torch.tensor([tokenizer.post_process(window).ids]) for window in windows]


def _take(pieces: Iterator[str], characters: int) -> str:
    """At least this many characters, unless the text ends."""
    taken = []
    while characters > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        characters -= len(piece)
    return "".join(taken)


def _load_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    if not path.is_file():
        raise _C.Error(
            f"'{path}' is missing, and text needs the model's tokenizer. Give .npz batches of token ids, "
            "or no data, and the model will write its own."
        )
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing more specific.
        raise _C.Error(f"'{path}' is not a tokenizer: {error}. Download it again.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
