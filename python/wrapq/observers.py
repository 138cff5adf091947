"""Observers written in Python."""

import inspect
from collections.abc import Callable

from wrapq import _C

ObserverFactory = Callable[..., _C.Observer]

_factories: dict[str, ObserverFactory] = {
    "minmax": _C.MinMaxObserver,
    "moving_average": _C.MovingAverageObserver,
    "percentile": _C.PercentileObserver,
    "entropy": _C.EntropyObserver,
    "mse": _C.MseObserver,
}


def register_observer(name: str, factory: ObserverFactory) -> None:
    """Lets `Spec(observer=name)` use a subclass of `Observer`, or a function that makes one.

    It is called once for each quantizer: with the `Spec` if it takes one, and else with nothing.
    """
    if not callable(factory) or (isinstance(factory, type) and not issubclass(factory, _C.Observer)):
        raise _C.Error(f"register_observer: '{name}' needs a subclass of wrapq.Observer, not {factory!r}.")
    _C.register_observer(name, factory if _takes_spec(factory) else lambda _spec: factory())
    _factories[name] = factory


def observer_name(observer: str | ObserverFactory) -> str:
    """The name under which a `Spec` holds `observer`. A class is registered if it is new."""
    if isinstance(observer, str):
        return observer
    for name, factory in _factories.items():
        if factory is observer:
            return name
    name = getattr(observer, "__name__", "observer")
    if name in _factories:
        name = f"{name}_{len(_factories)}"
    register_observer(name, observer)
    return name


def _takes_spec(factory: ObserverFactory) -> bool:
    if isinstance(factory, type) and not inspect.isfunction(inspect.getattr_static(factory, "__init__")):
        # The constructor is that of a C++ base, and has no signature to read.
        kinds = (_C.MinMaxObserver, _C.MovingAverageObserver, _C.PercentileObserver, _C.EntropyObserver)
        return issubclass(factory, (*kinds, _C.MseObserver))
    first = next(iter(inspect.signature(factory).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return False
    return first.name == "spec" or (first.default is first.empty and first.kind is not first.VAR_POSITIONAL)
