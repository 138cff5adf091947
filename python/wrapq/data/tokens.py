"""Cuts a text into windows of tokens."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wrapq import _C, hub
from wrapq.data.inputs import Feed, GraphInput, described, fixed_size
from wrapq.data.processors import TextCoder, load_tokenizer, most_positions
from wrapq.data.texts import read_texts

_WINDOW_TOKENS = 512
# A first guess of the characters in a token. More is read if it falls short.
_CHARACTERS_PER_TOKEN = 5


def decoder_windows(
    path: Path, column: str | None, model: hub.Source, tokenizer: hub.Source, length: int | None, count: int
) -> list[Feed]:
    """The first `count` windows of the joined text, as a language model is trained. The last may be short."""
    length = length or min(_WINDOW_TOKENS, hub.text_config(model).max_positions)
    coder = load_tokenizer(tokenizer).tokenizer
    # One window more, so that where the reading stopped cannot change a token that is used.
    wanted = (count + 1) * length
    text, characters = "", wanted * _CHARACTERS_PER_TOKEN
    with closing(read_texts(path, column)) as pieces:
        while True:
            more = _take(pieces, characters)
            text += more
            encoding = coder.encode(text.strip(), add_special_tokens=False)
            if len(encoding) >= wanted or len(more) < characters:
                break
            characters = len(text)
    windows = [{"input_ids": torch.tensor([window.ids])} for window in _windows(coder, encoding, length)]
    if not windows:
        raise _no_text(path)
    return windows[:count]


def record_reader(
    path: Path,
    column: str | None,
    inputs: Sequence[GraphInput],
    model: hub.Source,
    tokenizer: hub.Source,
    length: int | None,
    count: int | None,
) -> Callable[[], Iterator[Feed]]:
    """Reads the first `count` samples anew on each call. A sample is a line or a record, or a window of a long one."""
    ids = _ids_input(inputs, path)
    coder = load_tokenizer(tokenizer)
    fixed = fixed_size(ids, -1)
    if fixed and length and length > fixed:
        raise _C.Error(f"the length is {length} tokens, and the model's '{ids.name}' takes only {fixed}.")
    most = length or fixed or min(_WINDOW_TOKENS, most_positions(model), most_positions(tokenizer))

    def read() -> Iterator[Feed]:
        with closing(read_texts(path, column)) as texts:
            encodings = (coder.tokenizer.encode(text.strip(), add_special_tokens=False) for text in texts)
            windows = (window for whole in encodings for window in _windows(coder.tokenizer, whole, most))
            for window in itertools.islice(windows, count):
                yield _feed(window, coder, fixed, ids.name, inputs)

    if next(read(), None) is None:
        raise _no_text(path)
    return read


def _no_text(path: Path) -> _C.Error:
    return _C.Error(f"'{path}' holds no text to run the model on.")


def _take(pieces: Iterator[str], characters: int) -> str:
    """At least this many characters, unless the text ends."""
    taken = []
    while characters > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        characters -= len(piece)
    return "".join(taken)


def _windows(tokenizer: Any, encoding: Any, length: int) -> list[Any]:
    """Encodings of at most `length` tokens, each with the tokenizer's special ones."""
    if len(encoding) == 0:
        return []
    encoding.truncate(max(1, length - tokenizer.num_special_tokens_to_add(False)))
    return [tokenizer.post_process(window) for window in (encoding, *encoding.overflowing)]


def _ids_input(inputs: Sequence[GraphInput], path: Path) -> GraphInput:
    """The one named so, else the first of integers."""
    named = [wanted for wanted in inputs if wanted.name == "input_ids"]
    whole = [wanted for wanted in inputs if wanted.dtype in (torch.int32, torch.int64)]
    if not named and (not whole or whole[0].name.endswith("mask")):
        raise _C.Error(
            f"'{path}' is read as text, and the model takes no token ids, but {described(inputs)}. "
            "Give it a folder of images, audio or .npz files."
        )
    return (named or whole)[0]


def _feed(window: Any, coder: TextCoder, fixed: int | None, ids: str, inputs: Sequence[GraphInput]) -> Feed:
    if fixed:
        window.pad(fixed, pad_id=coder.pad_id)
    feed: dict[str, Tensor] = {
        ids: torch.tensor([window.ids]),
        "attention_mask": torch.tensor([window.attention_mask]),
        "token_type_ids": torch.tensor([window.type_ids]),
        "position_ids": torch.arange(len(window))[None],
    }
    # A decoder reads the text from its start, with nothing in its cache.
    for wanted in inputs:
        if wanted.name.startswith("past") and wanted.shape:
            feed[wanted.name] = torch.zeros(
                1, *(fixed_size(wanted, i) or 0 for i in range(1, len(wanted.shape)))
            )
        elif wanted.name == "use_cache_branch":
            feed[wanted.name] = torch.tensor(False)
    return feed
