"""Steps written in Python, and what steps did."""

from collections.abc import Callable

from torch import nn

from wrapq import _C
from wrapq.views import as_model

StepFactory = Callable[[], _C.Step]

_factories: dict[str, StepFactory] = {}


def register_step(name: str, factory: StepFactory) -> None:
    """Lets `Recipe(steps=[name])` use a subclass of `Step`, or a function that makes one.

    It is called with nothing: once for each calibration, and whenever a recipe is checked.
    """
    if not callable(factory) or (isinstance(factory, type) and not issubclass(factory, _C.Step)):
        raise _C.Error(f"a step is a name or a subclass of wrapq.Step, not {factory!r}.")
    _C.register_step(name, factory)
    _factories[name] = factory


def step_name(step: StepFactory) -> str:
    """The name under which a `Recipe` holds `step`. It is registered if it is new."""
    for name, factory in _factories.items():
        if factory is step:
            return name
    name = getattr(step, "__name__", "step")
    if _is_taken(name):
        name = f"{name}_{len(_factories)}"
    register_step(name, step)
    return name


def _is_taken(name: str) -> bool:
    try:
        _C.Recipe(steps=[name]).validate()
    except _C.Error:
        return False
    return True


class StepNotes(list[_C.StepNote]):
    """A list that prints as a summary."""

    def summary(self) -> str:
        """For each step, where it was applied and declined, naming promoted inputs and plainly rounded layers."""
        return _C.summarize_steps(self)

    def __str__(self) -> str:
        return self.summary()


def step_notes(model: nn.Module | _C.Model) -> StepNotes:
    """What each step did, and chose not to do, at each place."""
    return StepNotes(_C.step_notes(model if isinstance(model, _C.Model) else as_model(model)))
