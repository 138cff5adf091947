"""The timing helper and the stopwatch, on a clock that the test moves."""

import itertools

import pytest

from wrapq.cli.stopwatch import Stopwatch
from wrapq.timing import interleaved


@pytest.fixture
def clock(monkeypatch):
    """The durations so far, whose sum is the time."""
    spans = []
    monkeypatch.setattr("wrapq.timing.time", type("Clock", (), {"perf_counter": lambda: sum(spans)}))
    monkeypatch.setattr("wrapq.cli.stopwatch.time", type("Clock", (), {"monotonic": lambda: sum(spans)}))
    return spans


def test_jobs_take_turns_and_a_slow_call_does_not_count(clock):
    slow_at_times = itertools.chain([9, 1, 1, 9], itertools.repeat(1))
    jobs = {"a": lambda: clock.append(next(slow_at_times)), "b": lambda: clock.append(2)}
    assert interleaved(jobs, 5) == {"a": 1, "b": 2}
    assert clock[4:] == [1, 2, 9, 2, 1, 2, 1, 2, 1, 2]


def test_slow_jobs_get_three_rounds(clock):
    assert interleaved({"a": lambda: clock.append(10)}, 21, most_seconds=1) == {"a": 10}
    assert len(clock) == 2 + 3


def test_laps_too_short_to_show_still_add_up(clock):
    watch = Stopwatch()
    for part in "ab" * 50:
        clock.append(0.004)
        watch.lap("stage", part)
    [stage] = watch.stages()
    assert watch.seconds() == stage["seconds"] == pytest.approx(sum(stage["parts"].values())) == 0.4
