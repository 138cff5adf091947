"""ONNX files."""

from collections.abc import Iterator
from pathlib import Path

import torch
from float_files import Feeds, image_model, sentence_model, stored_feeds, tiny_network
from harness import Bench, Measurement, Row

from wrapq.speed import open_session, runner
from wrapq.timing import turns_of

NEEDS = ["sentences", "images"]
# wrapq's method, with the peer that does the same, the job's name and the goal.
METHODS = {
    "minmax": ("ONNX Runtime", "File to file, min/max", 2),
    "percentile": ("ONNX Runtime", "File to file, percentiles", 3),
    "best": ("NNCF", "File to file, with steps", 2),
}


def outputs_of(file: Path, feeds: Feeds) -> list[torch.Tensor]:
    session = open_session(file)
    return [torch.from_numpy(runner(session, feed)()[0]).flatten().double() for feed in feeds]


def with_cosine(
    measurement: Measurement, expected: list[torch.Tensor], file: Path, feeds: Feeds
) -> Measurement:
    cosines = [
        torch.cosine_similarity(*pair, 0) for pair in zip(expected, outputs_of(file, feeds), strict=True)
    ]
    return measurement | {"accuracy": f"{sum(cosines) / len(cosines):.4f}"}


def model_rows(bench: Bench, name: str, source: Path, calibration: Feeds, evaluation: Feeds) -> Iterator[Row]:
    is_transformer = name not in ("ResNet-50", "A tiny CNN")
    data, expected = stored_feeds(calibration, bench.folder), outputs_of(source, evaluation)
    files = {}
    for method, (peer, job, goal) in METHODS.items():
        arguments = {"method": method, "source": source, "data": data, "is_transformer": is_transformer}
        files |= {(tool, method): bench.folder / f"{tool}-{method}.onnx" for tool in ("wrapq", peer)}
        tools = {tool: arguments | {"output": files[tool, method]} for tool in ("wrapq", peer)}
        found = bench.in_turns("file_to_file", tools)
        ours, theirs = (
            with_cosine(found[tool]["file"], expected, files[tool, method], evaluation) for tool in tools
        )
        headline = f"{name}, {job.removeprefix('File to file, ')}" if name == "ViT-B" else None
        yield Row(
            job, name, ours, peer, theirs, goal if is_transformer or method != "best" else None, headline
        )

    longest = max(evaluation, key=lambda feed: sum(tensor.numel() for tensor in feed.values()))
    compared = {
        "with steps": files["wrapq", "best"],
        "min/max": files["wrapq", "minmax"],
        "peer": files["ONNX Runtime", "minmax"],
    }
    seconds = turns_of({key: runner(open_session(file), longest) for key, file in compared.items()}, 15)
    theirs = {"seconds": seconds.pop("peer")}
    for key, own in seconds.items():
        yield Row(
            f"Running the file, {key}",
            name,
            {"seconds": own},
            "ONNX Runtime's file",
            theirs,
            1.2 if is_transformer else 1,
        )


def rows(bench: Bench) -> Iterator[Row]:
    yield from model_rows(bench, "A tiny CNN", *tiny_network(bench.folder))
    yield from model_rows(
        bench, "MiniLM", *sentence_model("Xenova/all-MiniLM-L6-v2", bench.options.sentences, bench.folder)
    )
    for name, source in (
        ("DINOv2-small", "facebook/dinov2-small"),
        ("ViT-B", "google/vit-base-patch16-224"),
        ("ResNet-50", "microsoft/resnet-50"),
    ):
        yield from model_rows(bench, name, *image_model(source, bench.options.images, bench.folder))
