"""Makes a wheel require the torch that it was built with. A source archive takes any."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any


class PinTorch:
    """A provider of dynamic metadata, for scikit-build-core."""

    is_binary = False

    def build_state(self, build_state: str) -> None:
        self.is_binary = build_state.endswith("wheel")

    def dynamic_metadata(
        self, _settings: Mapping[str, Any], _project: Mapping[str, Any]
    ) -> dict[str, list[str]]:
        if not self.is_binary:
            return {"dependencies": []}
        # Without the local part, such as +cpu, so that the same release of another flavour will do.
        return {"dependencies": [f"torch=={metadata.version('torch').partition('+')[0]}"]}

    def dynamic_wheel(self, _settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}
