"""The quantizers of a model as a collection."""

from collections.abc import Iterable, Mapping
from typing import Any

from wrapq import _C


class Quantizers(dict[str, _C.Quantizer]):
    """Lists each quantizer once, and also answers to the other names of a shared one."""

    def __init__(self, listed: list[_C.Quantizer]) -> None:
        super().__init__((quantizer.name, quantizer) for quantizer in listed)
        self._aliases = {alias: quantizer for quantizer in listed for alias in quantizer.aliases}

    def __missing__(self, name: str) -> _C.Quantizer:
        return self._aliases[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._aliases

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self._aliases.get(name, default))

    def __repr__(self) -> str:
        return _C.quantizer_table(list(self.values()))

    def _repr_html_(self) -> str:
        return _C.quantizer_table_html(list(self.values()))


class DisabledScope:
    """Switches quantizers off inside a `with` block, where a model then gives its float outputs."""

    def __init__(self, quantizers: Mapping[str, _C.Quantizer] | Iterable[_C.Quantizer]) -> None:
        self._given = list(quantizers.values() if isinstance(quantizers, Mapping) else quantizers)

    def __enter__(self) -> None:
        self._disabled = [quantizer for quantizer in self._given if quantizer.enabled]
        for quantizer in self._disabled:
            quantizer.enabled = False

    def __exit__(self, *_error: object) -> None:
        for quantizer in self._disabled:
            quantizer.enabled = True
