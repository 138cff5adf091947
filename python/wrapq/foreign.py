"""Calls into other libraries, whose errors share no base class and whose logs are not for wrapq's users."""

import contextlib
import logging
import textwrap
import warnings
from collections.abc import Iterator

from wrapq import _C

_MOST_REASON_CHARACTERS = 700


@contextlib.contextmanager
def refusing(problem: str, advice: str = "") -> Iterator[None]:
    """Turns any error into wrapq's, on one line: the problem, the library's reason, and the way out."""
    try:
        yield
    except _C.Error:
        raise
    except Exception as error:
        reason = textwrap.shorten(str(error), _MOST_REASON_CHARACTERS) or type(error).__name__
        message = f"{problem}: {reason.rstrip('.')}. {advice}" if advice else f"{problem}: {reason}"
        raise _C.Error(message) from error


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Holds back the logs, warnings and progress bars of transformers and of the libraries under it."""
    from transformers.utils.logging import set_tqdm_hook

    earlier_level = logging.root.manager.disable
    earlier_hook = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(earlier_level)
        set_tqdm_hook(earlier_hook)
