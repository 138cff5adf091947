"""Times jobs against each other."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

# Long enough to hide the clock's cost, and the cache that the job before left cold.
_TURN_SECONDS = 0.005
_FEWEST_ROUNDS = 3


def _seconds_a_call(job: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        job()
    return (time.perf_counter() - start) / calls


def _calls_a_turn(job: Callable[[], object]) -> int:
    """Also warms the job up. A first call may be slow, so it is not the one that counts."""
    job()
    return math.ceil(_TURN_SECONDS / max(_seconds_a_call(job, 1), 1e-7))


def interleaved(
    jobs: Mapping[str, Callable[[], object]], rounds: int, most_seconds: float = math.inf
) -> dict[str, float]:
    """The median seconds that a call of each job takes."""
    return {name: statistics.median(turns) for name, turns in turns_of(jobs, rounds, most_seconds).items()}


def turns_of(
    jobs: Mapping[str, Callable[[], object]], rounds: int, most_seconds: float = math.inf
) -> dict[str, list[float]]:
    """The seconds that a call of each job takes, in each round.

    Every round gives each job a turn, so a machine whose speed drifts slows all alike. A short job is
    repeated within its turn. Each job is also called twice before the first round. Past `most_seconds`,
    three rounds are enough.
    """
    calls = {name: _calls_a_turn(job) for name, job in jobs.items()}
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    deadline = time.perf_counter() + most_seconds
    for done in range(rounds):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, job in jobs.items():
            seconds[name].append(_seconds_a_call(job, calls[name]))
    return seconds
