"""Arguments that subcommands share."""

import argparse
import copy
import re
from collections.abc import Iterable

from wrapq import _C
from wrapq.recipes import as_recipe
from wrapq.speed import provider_named

_LARGEST_COUNT = 1 << 24
_NUMBER = r"\d{0,15}\.?\d{1,15}(?:e-?\d)?"
_ACTIVATION_SPECS = ("inputs", "activations", "kv_cache")
_SPECS = ("weights", "tables", *_ACTIVATION_SPECS)


def count(text: str) -> int:
    """An argument's type: a whole number from 1."""
    if not text.isdecimal() or not 1 <= int(text) <= _LARGEST_COUNT:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to {_LARGEST_COUNT}")
    return int(text)


def share(text: str) -> float:
    """An argument's type: a number from 0, or a percentage."""
    found = re.fullmatch(rf"({_NUMBER})\s*(%?)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number such as 0.01 or 1%")
    return float(found[1]) / (100 if found[2] else 1)


def byte_count(text: str) -> int:
    """An argument's type: bytes, with a unit or without."""
    found = re.fullmatch(rf"({_NUMBER})\s*(?:([kmg])(i?))?b?", text.lower())
    if not found:
        raise argparse.ArgumentTypeError(f"'{text}' is not a size such as 90MB or 1.5GiB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmg".index(found[2] or " "))


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    presets = ", ".join(_C.Recipe.presets())
    add = parser.add_argument
    add("--recipe", default="w8a8", metavar="NAME|FILE", help=f"{presets} or a JSON file (default: w8a8)")
    add(
        "--target",
        metavar="T",
        help="the runtime: onnxruntime, tensorrt, transformers.js or compressed-tensors (default: the preset's)",
    )
    add("--steps", metavar="none|A,B", help="replace the recipe's steps")
    add("--kv-cache", metavar="FORMAT", help="round keys and values too, to a format such as int8")
    add("--skip", action="append", default=[], metavar="GLOB", help="leave in float; may be repeated")
    add("--placement", metavar="P", help="which activations to round: matmuls, attention or everything")
    add(
        "--observer",
        metavar="NAME",
        help="for activations: minmax, moving_average, percentile, entropy or mse",
    )
    add("--power-of-two", action="store_true", help="make every scale a power of two")
    add("--float16-scales", action="store_true", help="store scales as float16")


def recipe_from(arguments: argparse.Namespace) -> _C.Recipe:
    recipe = as_recipe(arguments.recipe, arguments.target)
    if arguments.steps is not None:
        recipe.steps = (
            [] if arguments.steps == "none" else [step.strip() for step in arguments.steps.split(",")]
        )
    if arguments.kv_cache is not None:
        recipe.kv_cache = _C.Spec(arguments.kv_cache)
    if arguments.placement is not None:
        recipe.placement = arguments.placement
    if arguments.observer is not None:
        if all(getattr(recipe, field) is None for field in _ACTIVATION_SPECS):
            raise _C.Error(f"--observer sets the ranges of activations, and {recipe.preset} rounds none.")
        _change_specs(recipe, _ACTIVATION_SPECS, observer=arguments.observer, observer_options={})
    weights = recipe.weights
    has_fp8_scales = weights is not None and weights.fp8_scale and "int" in weights.format
    if has_fp8_scales and (arguments.power_of_two or arguments.float16_scales):
        _change_specs(recipe, ["weights"], fp8_scale=False)
    if arguments.power_of_two:
        _change_every_spec(recipe, power_of_two=True)
    if arguments.float16_scales:
        _change_every_spec(recipe, float16_scale=True)
    recipe.skip = [*recipe.skip, *arguments.skip]
    recipe.validate()
    return recipe


def _changed(spec: _C.Spec, changes: dict[str, object]) -> _C.Spec:
    result = copy.copy(spec)
    for name, value in changes.items():
        setattr(result, name, value)
    return result


def _change_specs(recipe: _C.Recipe, fields: Iterable[str], **changes: object) -> None:
    for field in fields:
        if (spec := getattr(recipe, field)) is not None:
            setattr(recipe, field, _changed(spec, changes))


def _change_every_spec(recipe: _C.Recipe, **changes: object) -> None:
    """The overrides too: a device that needs a form of scale needs it everywhere."""
    _change_specs(recipe, _SPECS, **changes)
    recipe.overrides = {pattern: _changed(spec, changes) for pattern, spec in recipe.overrides.items()}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """How to find a model's parts, and to run it."""
    add = parser.add_argument
    add("--column", metavar="NAME|N", help="the field or column of DATA that holds the text")
    add("--tokenizer", metavar="SOURCE", help="a name, folder or tokenizer.json (default: the model's)")
    add("--preprocessor", metavar="SOURCE", help="the same for images and audio: preprocessor_config.json")
    add("--onnx-file", metavar="NAME", help="which ONNX file of a Hugging Face name or folder to take")
    add(
        "--provider",
        action="append",
        type=_provider,
        dest="providers",
        metavar="NAME",
        help="ONNX Runtime's execution provider, such as cuda (default: cpu); may be repeated",
    )


def _provider(name: str) -> str:
    try:
        return provider_named(name)
    except _C.Error as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
