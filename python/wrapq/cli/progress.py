"""Progress bars on standard error."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from rich import progress as bars
from rich.console import Console

from wrapq.cli.ranks import own_rank
from wrapq.shells.text_model import Progress

Item = TypeVar("Item")


@contextlib.contextmanager
def progress_bars(totals: Mapping[str, int]) -> Iterator[Progress]:
    """A callback that draws a bar for each stage. `totals` has those that the library cannot know.

    Only finished work stays on the screen or goes to a log, so an error is the one line there.
    """
    console = Console(stderr=True, markup=False, highlight=False, quiet=own_rank() != 0)
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=console.quiet or not console.is_terminal,
    )
    tasks: dict[str, bars.TaskID] = {}

    def report(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = display.add_task(stage, total=None)
        display.update(tasks[stage], completed=done, total=total or totals.get(stage))

    with display:
        yield report
    console.print(display.get_renderable())


def counted(items: Iterable[Item], stage: str, progress: Progress) -> Iterator[Item]:
    """Reports each item once it has been used."""
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, 0)
