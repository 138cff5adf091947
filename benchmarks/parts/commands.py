"""Whole commands, with their start-up."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from float_files import image_model, stored_feeds
from harness import Bench, Row

from wrapq.timing import turns_of

NEEDS = ["images"]
MODEL = "microsoft/resnet-50"


def rows(bench: Bench) -> Iterator[Row]:
    file, feeds, _ = image_model(MODEL, bench.options.images, bench.folder)
    command, output = Path(sys.executable).with_name("wrapq"), bench.folder / "command.onnx"
    data = ["--calibration", bench.options.images, "--samples", str(len(feeds)), "--preprocessor", MODEL]
    commands = {
        "help": [command, "--help"],
        "nothing": [sys.executable, "-c", "pass"],
        "import": [sys.executable, "-c", "import wrapq; wrapq.quantize"],
        "torch": [sys.executable, "-c", "import torch"],
        "inspect": [command, "inspect", file],
        "load": [sys.executable, "-c", "import sys, onnx; onnx.load(sys.argv[1])", file],
        "torch and load": [sys.executable, "-c", "import sys, onnx, torch; onnx.load(sys.argv[1])", file],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    seconds = turns_of({name: partial(run, words) for name, words in commands.items()}, 3)
    times = {name: {"seconds": own} for name, own in seconds.items()}
    yield Row("`wrapq --help`", "", times["help"], "an idle Python", times["nothing"])
    yield Row("Importing all of wrapq", "", times["import"], "importing torch", times["torch"])
    yield Row("`wrapq inspect`", "102 MB", times["inspect"], "`onnx.load`", times["load"])
    yield Row(
        "`wrapq inspect`",
        "102 MB",
        times["inspect"],
        "the same, with torch imported",
        times["torch and load"],
        0.67,
    )

    words = [command, "quantize", file, "-o", output, "--steps", "none", "--no-verdict", *data]
    ours = {"seconds": turns_of({"wrapq": partial(run, words)}, 1)["wrapq"]}
    arguments = {
        "source": file,
        "output": output,
        "data": stored_feeds(feeds, bench.folder),
        "is_transformer": False,
    }
    theirs = bench.run("ONNX Runtime", "file_to_file", method="minmax", **arguments)["process"]
    yield Row(
        "`wrapq quantize --steps none`, from photos",
        "ResNet-50",
        ours,
        "a script on ONNX Runtime, from arrays",
        theirs,
    )
