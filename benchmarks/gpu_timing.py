"""The timing helper, for work that a GPU does after the call has returned."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from wrapq.timing import interleaved

Ways = Mapping[str, Callable[[], object]]


def _finish(job: Callable[[], object], calls: int) -> None:
    for _ in range(calls):
        job()
    torch.cuda.synchronize()


def seconds_of(ways: Ways, calls: int = 20, rounds: int = 7) -> dict[str, float]:
    """The median seconds a call, when `calls` are queued and then waited for. The host's time counts."""
    batches = interleaved({name: partial(_finish, job, calls) for name, job in ways.items()}, rounds)
    return {name: seconds / calls for name, seconds in batches.items()}


def print_header(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
