"""Calibrating and running SmolLM2-135M."""

from collections.abc import Iterator

import torch
from harness import Bench, Row, has_vnni

NEEDS = ["text"]


def rows(bench: Bench) -> Iterator[Row]:
    text = bench.options.text
    ours, theirs = (bench.run(tool, "calibrate", text=text) for tool in ("wrapq", "ModelOpt"))
    goal = 2 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1.2
    for method in ("min/max", "histograms"):
        job = f"Calibration with {method}"
        yield Row(
            job,
            "512 tokens",
            ours[method],
            "ModelOpt",
            theirs[method],
            goal,
            job if method == "min/max" else None,
        )
        yield Row(job, "512 tokens", ours[method], "wrapq's float pass", ours["float"], 0.95)

    for preset, peer, lengths, goal in (
        ("w8a8", "ModelOpt", [1, 512, 4096], 3 if has_vnni() else 1.5),
        ("npu", "TICO", [512], 4),
    ):
        ours = bench.run("wrapq", "simulate", preset=preset, text=text, lengths=lengths)
        theirs = bench.run(peer, "simulate", text=text, lengths=lengths)
        for length in lengths:
            aims = (goal, f"Simulated {preset}") if length == 512 else ()
            tokens = f"{length:,} token{'s' * (length > 1)}"
            yield Row(f"Simulated `{preset}`", tokens, ours[str(length)], peer, theirs[str(length)], *aims)

    ours, theirs = (bench.run(tool, "generate", text=text) for tool in ("wrapq", "transformers"))
    for preset in ("w8a8", "w4a16"):
        goal = 2 if has_vnni() else 1
        yield Row(
            f"`generate()`, `{preset}`",
            "32 tokens",
            ours[preset],
            "float transformers",
            theirs["float"],
            goal,
        )
