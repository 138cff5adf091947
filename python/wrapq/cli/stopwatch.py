"""Stage times that add up to the total."""

import time
from collections import Counter
from typing import Any

# Times are counted in whole ticks, so that the rounded figures add up too.
_TICKS_A_SECOND = 100


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._spent = 0
        self._stages: dict[str, Counter[str]] = {}

    def lap(self, stage: str, part: str) -> None:
        """Counts the time since the last lap towards this part of this stage."""
        now = round((time.monotonic() - self._start) * _TICKS_A_SECOND)
        self._stages.setdefault(stage, Counter())[part] += now - self._spent
        self._spent = now

    def seconds(self) -> float:
        """Up to the last lap."""
        return self._spent / _TICKS_A_SECOND

    def stages(self) -> list[dict[str, Any]]:
        return [
            {
                "name": stage,
                "seconds": parts.total() / _TICKS_A_SECOND,
                "parts": {part: ticks / _TICKS_A_SECOND for part, ticks in parts.items()},
            }
            for stage, parts in self._stages.items()
        ]
