"""Makes up inputs for any graph, from their names, types and shapes.

A file does not say which sizes its dynamic axes can take, so there are several guesses, to be tried in turn.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from wrapq import _C, hub
from wrapq.data.inputs import Feed, GraphInput, fixed_size
from wrapq.data.processors import load_tokenizer
from wrapq.foreign import refusing
from wrapq.publishing.outline import Outline

_PAST_TOKENS = 8
_USUAL_SIDES = (224, 384, 256, 512, 448, 336, 518, 640, 1024, 64, 32, 28)
_SOUND_NAMES = ("input_values", "audio", "wave")
_CACHE_SWITCH = "use_cache_branch"
_SENTENCES = (
    "The train to the coast leaves at seven in the morning, and it is usually full of people on their way to work.",
    "Water boils at a lower temperature in the mountains, because the pressure of the air is lower there.",
    "She opened the letter, read it twice, and then put it back on the table without saying a word to anyone.",
    "To make the bread, mix the flour with salt and warm water, and leave the dough to rise for two hours.",
)


@dataclass(frozen=True)
class Hints:
    """What the files beside a model say of its inputs."""

    # Its config.json.
    settings: Mapping[str, Any]
    # Rounding harms a language model far more on random tokens than on text.
    sentences: list[list[int]]

    @staticmethod
    def of(home: hub.Source, settings: Mapping[str, Any]) -> "Hints":
        """Without a tokenizer that works, token ids are random."""
        with contextlib.suppress(_C.Error), refusing("the tokenizer cannot encode text"):
            tokenizer = load_tokenizer(home).tokenizer
            return Hints(settings, [ids for text in _SENTENCES if (ids := tokenizer.encode(text).ids)])
        return Hints(settings, [])


@dataclass(frozen=True)
class _Guess:
    batch: int = 4
    length: int = 16
    side: int = 224
    channels: int = 3
    # Of a spectrogram.
    bands: int = 80
    frames: int = 3000
    # Of a waveform.
    samples: int = 16000


@dataclass(frozen=True)
class Situation:
    """Which way a batch takes through the graph."""

    has_past: bool
    switches: tuple[tuple[str, bool], ...]

    @staticmethod
    def of(feed: Feed) -> "Situation":
        switches = {name: x for name, x in feed.items() if x.dtype == torch.bool and x.numel() == 1}
        return Situation(
            any(_is_past(name) and x.numel() > 0 for name, x in feed.items()),
            tuple((name, bool(x)) for name, x in sorted(switches.items()) if "mask" not in name),
        )

    def __str__(self) -> str:
        parts = [f"{name} {str(value).lower()}" for name, value in self.switches]
        return ", ".join(parts or ["a past"] * self.has_past)


def choices_of_trials(outline: Outline, hints: Hints, real: list[Feed]) -> list[list[Feed]]:
    """Each choice has the `real` batches, and a made-up one for each situation that they leave out."""
    if odd := [given.name for given in outline.inputs if given.dtype is None]:
        raise _C.Error(f"its input '{odd[0]}' is no tensor of numbers, so it cannot be run and checked.")
    covered = set(map(Situation.of, real))
    choices = {}
    for guess, situations in itertools.product(_guesses(hints.settings), _situations(outline.inputs)):
        shapes = {way: _shapes(outline.inputs, guess, way) for way in situations if way not in covered}
        if (key := repr(shapes)) not in choices:
            choices[key] = real + [_feed(outline, hints, sizes, way) for way, sizes in shapes.items()]
    return list(choices.values())


def continued(feed: Feed, outputs: Feed) -> Feed | None:
    """A decoder's next step, on the cache that `feed` gave. None if the outputs hold no cache.

    A random cache lacks the first token that attention rests on, and then the least rounding changes everything.
    """
    presents = {name: re.sub("^past(_key_values)?", "present", name) for name in feed if _is_past(name)}
    if not presents or not outputs.keys() >= set(presents.values()):
        return None

    def following(name: str, x: Tensor) -> Tensor:
        if name in presents:
            return outputs[presents[name]]
        if name == _CACHE_SWITCH:
            return torch.ones_like(x)
        if "encoder" in name or x.dim() == 0:
            return x
        if "mask" in name:
            return torch.cat([x, torch.ones_like(x[..., :1])], -1)
        if "position" in name:
            return x[..., -1:] + 1
        return x[:, -1:] if name.endswith(("input_ids", "inputs_embeds")) else x

    return {name: following(name, x) for name, x in feed.items()}


def _is_past(name: str) -> bool:
    return name.startswith("past")


def _is_switch(given: GraphInput) -> bool:
    return given.dtype == torch.bool and "mask" not in given.name and set(given.shape or ()) <= {1}


def _situations(inputs: Sequence[GraphInput]) -> list[list[Situation]]:
    """All switches off, and then each one on. A decoder that cannot start without a past has a second list."""
    switches = sorted(given.name for given in inputs if _is_switch(given))
    pasts = [given for given in inputs if _is_past(given.name)]

    def situation(on: str | None, has_past: bool) -> Situation:
        return Situation(has_past, tuple((name, name == on) for name in switches))

    if not pasts or _CACHE_SWITCH in switches:
        return [[situation(on, bool(pasts) and on == _CACHE_SWITCH) for on in (None, *switches)]]
    with_past = [situation(on, True) for on in (None, *switches)]
    # An encoder's keys are never empty, unless another branch computes them.
    if any("encoder" in given.name for given in pasts):
        return [with_past]
    return [[situation(None, False), *with_past], with_past]


def _guesses(settings: Mapping[str, Any]) -> Iterator[_Guess]:
    """The model's configuration, if there is one, knows the size of its images."""
    parts = [settings, *(part for part in settings.values() if isinstance(part, dict))]
    sides = [side for part in parts if isinstance(side := part.get("image_size"), int) and 0 < side <= 4096]
    first = _Guess(side=(*sides, *_USUAL_SIDES)[0])
    yield first
    alone = replace(first, batch=1)
    yield alone
    yield replace(alone, channels=1, bands=128)
    yield from (replace(alone, side=side) for side in (*sides, *_USUAL_SIDES))
    yield from (replace(alone, length=length) for length in (1, 4, 128))


def _shapes(inputs: Sequence[GraphInput], guess: _Guess, way: Situation) -> dict[str, list[int]]:
    """Axes of one name get one size. The cache's are left out of that, as exporters name them loosely."""
    tokens = next((fixed_size(given, -1) for given in inputs if given.name.endswith("input_ids")), None)
    length = tokens or (1 if way.has_past else guess.length)
    has_cache = any(_is_past(given.name) for given in inputs)
    named: dict[str, int] = {}

    def size(given: GraphInput, axis: int, symbol: str) -> int:
        counts_tokens = "seq" in symbol or ("position" in given.name and len(_axes(given)) == 1)
        if "batch" in symbol.lower() or (axis == 0 and not counts_tokens):
            return named.setdefault(symbol, guess.batch) if symbol else guess.batch
        past = _PAST_TOKENS * way.has_past
        if _is_past(given.name):
            return guess.length * way.has_past if "encoder" in given.name else past
        if has_cache and "encoder" in given.name:
            return guess.length
        if has_cache and "mask" in given.name and axis == len(_axes(given)) - 1:
            return past + length
        wanted = _media_size(given, axis, symbol, guess) or length
        return named.setdefault(symbol, wanted) if symbol else wanted

    # A mask follows the tensor that it masks.
    return {
        given.name: [
            fixed_size(given, axis) or size(given, axis, symbol if isinstance(symbol, str) else "")
            for axis, symbol in enumerate(_axes(given))
        ]
        for given in sorted(inputs, key=lambda given: "mask" in given.name)
    }


def _axes(given: GraphInput) -> Sequence[int | str]:
    if given.shape is not None:
        return given.shape
    return [] if _is_switch(given) else ["", ""]


def _media_size(given: GraphInput, axis: int, symbol: str, guess: _Guess) -> int | None:
    rank = len(_axes(given))
    is_image = rank >= 4 and _is_float(given) and "mask" not in given.name
    if "channel" in symbol or (is_image and axis == rank - 3 and fixed_size(given, -1) not in (1, 3)):
        return guess.channels
    if "height" in symbol or "width" in symbol or (is_image and axis >= rank - 3):
        return guess.side
    if given.name == "input_features" and rank == 3 and fixed_size(given, -1) in (None, guess.frames):
        return guess.bands if axis == 1 else guess.frames
    if _is_float(given) and axis == rank - 1 and any(word in given.name for word in _SOUND_NAMES):
        return guess.samples
    return None


def _is_float(given: GraphInput) -> bool:
    return given.dtype is not None and given.dtype.is_floating_point


def _feed(outline: Outline, hints: Hints, shapes: dict[str, list[int]], way: Situation) -> Feed:
    random = torch.Generator().manual_seed(0)
    length = next((shape[-1] for shape in shapes.values() if len(shape) > 1), 1)
    switches = dict(way.switches)

    def values(given: GraphInput, shape: list[int]) -> Tensor:
        name = given.name
        if name in switches:
            return torch.full(shape, switches[name])
        if "mask" in name:
            return _padding_mask(shape)
        if _is_float(given):
            noise = torch.randn(shape, generator=random)
            # A few numbers alone are settings, such as a speed, and those are near 1.
            return noise if len(shape) > 1 else (noise / 8).exp()
        if "position" in name and shape:
            return (torch.arange(shape[-1]) + _PAST_TOKENS * way.has_past).expand(shape)
        if "token_type" in name:
            return torch.zeros(shape)
        if name.endswith("input_ids") and len(shape) == 2 and hints.sentences:
            rows = itertools.islice(itertools.cycle(hints.sentences), shape[0])
            ids = torch.tensor([(row * shape[1])[: shape[1]] for row in rows])
            return ids % outline.table_rows[name] if name in outline.table_rows else ids
        if name in outline.table_rows or given.dtype == torch.uint8:
            return torch.randint(outline.table_rows.get(name, 256), shape, generator=random)
        if len(shape) <= 1:
            return torch.full(shape, length if "len" in name else 1)
        return torch.randint(2, shape, generator=random)

    return {given.name: values(given, shapes[given.name]).to(given.dtype) for given in outline.inputs}


def _padding_mask(shape: list[int]) -> Tensor:
    """The last row ends in padding, which is where float16 goes wrong."""
    mask = torch.ones(shape)
    if len(shape) > 1 and shape[0] > 1:
        mask[-1, ..., shape[-1] - shape[-1] // 4 :] = 0
    return mask
