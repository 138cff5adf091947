"""How near a file's outputs are to float's, and how near each mode must come."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from wrapq import _C
from wrapq.data.inputs import Feed
from wrapq.publishing.trials import Situation

FLOAT32 = "fp32"
# Anything larger stands for minus infinity in a mask, and would drown the other values.
_LARGEST_VALUE = 1e30
# Fewer logits may be scores of their own, and not the input of a softmax.
_LEAST_VOCABULARY = 1000


@dataclass(frozen=True)
class Closeness:
    """Of the output that is furthest from float's. A model without a steady float output has no SQNR."""

    output: str | None = None
    sqnr_db: float | None = None
    # The least of any output.
    cosine: float | None = None
    # The share of labels that are float's.
    agreement: float | None = None
    # With the activations left in float, if that was measured.
    weights_sqnr_db: float | None = None


@dataclass(frozen=True)
class Limit:
    sqnr_db: float
    # For a model whose only outputs are labels.
    agreement: float = 0.5
    # If set, it is enough that the weights alone reach the SQNR, and the whole file this.
    cosine: float | None = None

    def shortfall(self, closeness: Closeness) -> str | None:
        if closeness.sqnr_db is not None and not closeness.sqnr_db >= self.sqnr_db:
            return f"{closeness.output} has an SQNR of {closeness.sqnr_db:.1f} dB, below {self.sqnr_db:g}"
        if closeness.agreement is not None and closeness.agreement < self.agreement:
            return f"{closeness.output} equals float's in only {closeness.agreement:.0%} of its places"
        return None


UNCHANGED = Limit(60, agreement=1)


def limits_for(per_channel: bool, least_sqnr_db: float | None) -> dict[str, Limit]:
    """By mode. They tell a broken file from a sound one, and `least_sqnr_db` replaces them."""
    # Zeros have 0 dB, and the outputs of wrong weights less. A sound transformer can be as low as 5.
    coarse = Limit(2)
    # Outliers set the one scale of a tensor's activations, which can cost a sound file all of its SQNR.
    eight_bits = Limit(10 if per_channel else coarse.sqnr_db, cosine=0.25)
    limits = {
        "fp16": Limit(30),
        **dict.fromkeys(("q8", "int8", "uint8"), eight_bits),
        **dict.fromkeys(("q4", "q4f16", "bnb4"), coarse),
    }
    if least_sqnr_db is not None:
        limits = dict.fromkeys(limits, Limit(least_sqnr_db))
    return {FLOAT32: UNCHANGED, **limits}


def closeness_of(runs: Iterable[tuple[Feed, Feed, Feed]], unsteady: Collection[str]) -> Closeness:
    """A run is the inputs, float's outputs and the file's. Raises if they cannot be compared.

    Each output is judged alone in each situation, so that a sound one cannot hide a broken one.
    """
    pairs: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for feed, expected, actual in runs:
        situation = str(Situation.of(feed))
        for name, wanted in expected.items():
            place = f"'{name}' with {situation}" if situation else f"'{name}'"
            pair = _comparable(wanted, actual[name], name not in unsteady, name == "logits", place)
            if pair[0].numel():
                pairs.setdefault(place, []).append(pair)
    ratios, cosines, shares = {}, [], {}
    for place, parts in pairs.items():
        wanted, found = map(torch.cat, zip(*parts, strict=True))
        if not wanted.is_floating_point():
            shares[place] = float((wanted == found).double().mean())
        elif torch.equal(wanted, found):
            ratios[place] = math.inf
        else:
            comparison = _C.compare(wanted, found, None)
            ratios[place] = comparison.sqnr_db
            cosines.append(comparison.cosine)
    if ratios:
        return Closeness(min(ratios, key=ratios.__getitem__), min(ratios.values()), min(cosines, default=1))
    if shares:
        return Closeness(min(shares, key=shares.__getitem__), agreement=min(shares.values()))
    return Closeness()


def _comparable(
    wanted: Tensor, found: Tensor, is_steady: bool, is_logits: bool, place: str
) -> tuple[Tensor, Tensor]:
    """The values of both that can be compared, flat."""
    if found.dim() != wanted.dim() or (is_steady and found.shape != wanted.shape):
        raise _C.Error(f"{place} has the shape {list(found.shape)}, and float's has {list(wanted.shape)}.")
    if not is_steady:
        if wanted.isfinite().all() and not found.isfinite().all():
            raise _C.Error(f"{place} holds NaN or infinity.")
        return torch.empty(0), torch.empty(0)
    real = wanted.double().abs() < _LARGEST_VALUE
    if not found[real].isfinite().all() or (found.isnan() & ~wanted.isnan()).any():
        raise _C.Error(f"{place} holds NaN or infinity.")
    if is_logits and wanted.dim() == 3 and wanted.shape[-1] >= _LEAST_VOCABULARY:
        wanted, found = _centred(wanted, real), _centred(found, real)
    return wanted[real], found[real]


def _centred(scores: Tensor, real: Tensor) -> Tensor:
    """The level of a token's scores means nothing, and can be most of the signal, or most of the error."""
    kept = scores.float().where(real, 0)
    return kept - kept.sum(-1, keepdim=True) / real.sum(-1, keepdim=True)
