"""What the extension was built from, known without loading it."""

import json
from importlib import metadata
from pathlib import Path


def checked_version() -> str:
    """wrapq's version. Raises unless torch is the release that it was built with, whose layouts it relies on."""
    record = Path(__file__).with_name("_build.json")
    if not record.exists():
        raise ImportError(
            f"'{record.parent}' holds only wrapq's sources. Build it: `make`, or `pip install .`"
        )
    built = json.loads(record.read_text(encoding="utf-8"))
    installed = metadata.version("torch")
    if not installed.startswith(f"{built['torch']}."):
        raise ImportError(
            f"wrapq was built for torch {built['torch']}, and torch {installed} is installed. Run "
            f"`pip install 'torch=={built['torch']}.*'`, or build wrapq for this torch: "
            "`pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps SOURCE`."
        )
    return str(built["wrapq"])
