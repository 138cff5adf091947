"""The forms in which a recipe may be given."""

import copy
import os
from pathlib import Path

from wrapq import _C

RecipeLike = _C.Recipe | str | os.PathLike[str]

_MAX_RECIPE_BYTES = 16 << 20


def as_recipe(recipe: RecipeLike, target: str | None = None) -> _C.Recipe:
    """A new `Recipe` from a preset's name, another recipe or a JSON file, for `target` if that is given."""
    if isinstance(recipe, _C.Recipe):
        result = copy.copy(recipe)
    elif isinstance(recipe, str) and not _names_file(recipe):
        return _C.Recipe(recipe) if target is None else _C.Recipe(recipe, target)
    elif isinstance(recipe, str | os.PathLike):
        result = _read_recipe(Path(recipe))
    else:
        raise _C.Error(f"a recipe is a preset's name, a Recipe or a JSON file's path, not {recipe!r}.")
    if target is not None:
        result.target = target
    return result


def with_target(recipe: RecipeLike, target: str) -> _C.Recipe:
    """A copy for another target. The formats that its preset chose follow the target."""
    return as_recipe(recipe, target)


def _names_file(name: str) -> bool:
    if name in _C.Recipe.presets():
        return False
    return name.lower().endswith(".json") or os.sep in name or Path(name).is_file()


def _read_recipe(path: Path) -> _C.Recipe:
    text = _C.read_text(path, _MAX_RECIPE_BYTES).decode("utf-8-sig", errors="replace")
    try:
        return _C.Recipe.from_json(text)
    except _C.Error as error:
        raise _C.Error(f"'{path}': {error}") from None
